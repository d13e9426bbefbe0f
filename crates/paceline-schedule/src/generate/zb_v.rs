//! ZB-V (Qi et al., 2024): each rank has a stage on the way down the ranks and one on the way up.
//! When forward, input gradient and weight gradient cost the same, no rank waits between its first
//! action and its last.

use crate::Work::{BackwardInput, BackwardWeight, Forward};
use crate::{Action, Rank, StageMap, Work};

const DOWN: usize = 0;
const UP: usize = 1;

pub(super) fn actions(map: StageMap, rank: Rank, micro_batches: usize) -> Vec<Action> {
    let (above, below) = (rank.0, map.ranks() - rank.0);
    // The pattern needs this many micro-batches to fill. With fewer, the spare ones are left out.
    let filled = micro_batches.max(2 * map.ranks() - 1);
    let steady = [
        (Forward, DOWN),
        (BackwardInput, DOWN),
        (BackwardWeight, DOWN),
        (Forward, UP),
        (BackwardInput, UP),
        (BackwardWeight, UP),
    ];
    let phases: [(usize, &[(Work, usize)]); 8] = [
        (2 * below - 1, &[(Forward, DOWN)]),
        (above, &[(Forward, UP), (Forward, DOWN)]),
        (below, &steady[3..]),
        (filled - map.ranks(), &steady),
        (above, &[(BackwardInput, DOWN), (BackwardInput, UP)]),
        (below, &steady[1..3]),
        (above, &[(BackwardWeight, UP)]),
        (above, &[(BackwardWeight, DOWN)]),
    ];
    let mut counts = [[0; 2]; 4];
    phases
        .into_iter()
        .flat_map(|(repeats, pattern)| std::iter::repeat_n(pattern, repeats).flatten())
        .filter_map(|&(work, slot)| {
            let count = &mut counts[work as usize][slot];
            *count += 1;
            (*count <= micro_batches)
                .then(|| Action::new(work, map.stage_at(rank, slot), *count - 1))
        })
        .collect()
}
