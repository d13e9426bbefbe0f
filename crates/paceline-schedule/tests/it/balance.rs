use paceline_schedule::{balance, balance_layers, check_layer_balance};
use proptest::prelude::*;

#[test]
fn the_embedding_and_the_head_are_counted() {
    let layers =
        |count: usize, head, stages| balance_layers(0.0, &vec![1.0; count], head, stages).unwrap();
    assert_eq!(layers(30, 2.0, 4), [8, 8, 8, 6]);
    assert_eq!(layers(30, 0.0, 4), [7, 8, 8, 7]);
    assert_eq!(layers(6, 9.0, 3), [3, 3, 0]);
    assert_eq!(layers(2, 1.0, 4), [0, 1, 1, 0]);
    assert_eq!(layers(5, 1.0, 1), [5]);
}

#[test]
fn a_balance_that_cannot_work_says_why() {
    let message =
        |counts: &[usize], stages| check_layer_balance(counts, 4, stages).unwrap_err().to_string();
    assert_eq!(message(&[2, 3], 2), "balance adds up to 5 layers, but the model has 4");
    assert!(message(&[2, 2], 3).contains("2 entries, but there are 3 stages"));
    assert!(message(&[2, 0, 2], 3).contains("stage 1 with nothing to run"));
    assert!(message(&[usize::MAX, 5], 2).contains("adds up to"));
    assert!(message(&[1; 7], 7).contains("7 stages are more than the 6 parts"));
    assert_eq!(check_layer_balance(&[0, 4, 0], 4, 3), Ok(()));
    assert!(balance(&[1.0, f64::INFINITY], 2).is_err());
    assert!(balance(&[1.0], 0).is_err());
}

/// The least cost of the costliest stage, by trying every cut.
fn least_bottleneck(costs: &[u32], stages: usize) -> u32 {
    if stages == 1 {
        return costs.iter().sum();
    }
    let cut = |first: usize| {
        least_bottleneck(&costs[first..], stages - 1).max(costs[..first].iter().sum())
    };
    (1..=costs.len() + 1 - stages).map(cut).min().unwrap()
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn no_other_cut_has_a_cheaper_costliest_stage(costs in prop::collection::vec(0u32..20, 4..10), stages in 1usize..=4) {
        let counts = balance(&costs.iter().map(|&cost| f64::from(cost)).collect::<Vec<_>>(), stages).unwrap();
        prop_assert!(counts.len() == stages && !counts.contains(&0));
        prop_assert_eq!(counts.iter().sum::<usize>(), costs.len());
        let mut rest = costs.iter();
        let costliest = counts.iter().map(|&count| rest.by_ref().take(count).sum::<u32>()).max();
        prop_assert_eq!(costliest, Some(least_bottleneck(&costs, stages)));
    }
}
