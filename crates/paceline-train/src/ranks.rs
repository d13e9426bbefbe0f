//! Small values that all ranks of a run tell each other. Every rank has to make the same calls.

use paceline::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Every rank's `value`, in the order of the ranks.
pub(crate) fn from_all<T: Serialize + DeserializeOwned>(
    world: &Group,
    value: &T,
) -> Result<Vec<T>> {
    let messages = world.exchange(&serde_json::to_vec(value).map_err(Error::failure)?)?;
    messages.iter().map(|bytes| serde_json::from_slice(bytes).map_err(Error::failure)).collect()
}

/// Whether `condition` holds on any rank.
pub(crate) fn on_any_rank(world: &Group, condition: bool) -> Result<bool> {
    Ok(from_all(world, &condition)?.contains(&true))
}

/// Like [`from_all`], for numbers that may be infinite or NaN, which JSON cannot hold.
pub(crate) fn floats_from_all<const N: usize>(
    world: &Group,
    values: [f64; N],
) -> Result<Vec<[f64; N]>> {
    let all = from_all(world, &Vec::from(values.map(f64::to_bits)))?;
    Ok(all.iter().map(|bits| std::array::from_fn(|index| f64::from_bits(bits[index]))).collect())
}
