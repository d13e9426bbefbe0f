//! A cache that does not fit its pass is refused, and is left empty.

use paceline::nn::{Attention, AttentionConfig, Init, Layer, Rotary};
use paceline::{Cache, Context, Device, Result, Tensor};

#[test]
fn a_pass_that_does_not_fit_its_cache_is_refused() -> Result<()> {
    let device = &Device::cpu()?;
    let layer = |change: &dyn Fn(&mut AttentionConfig)| {
        let mut config = AttentionConfig::new(8, 2);
        change(&mut config);
        Attention::new(&mut Init::new(device, 0), &config)
    };
    let rotary = Rotary::new(device, &[1.0, 0.1], 4)?;
    let (plain, grouped) = (layer(&|_| {})?, layer(&|it| it.kv_heads = 1)?);
    let (short, bidirectional) =
        (layer(&|it| it.rotary = Some(rotary.clone()))?, layer(&|it| it.causal = false)?);
    let pass = |cache: &mut Cache, layers: &[&Attention], batch| {
        let x = Tensor::normal(device, &[batch, 3, 8], 1)?;
        Context::continuing([cache], |context| {
            layers.iter().try_fold(x, |x, layer| layer.forward(&x, context))
        })
    };
    let cases: [(&[&Attention], usize, &str); 6] = [
        (&[&plain], 1, "filled by other layers"),
        (&[&plain, &plain, &plain], 1, "filled by other layers"),
        (&[&plain, &grouped], 1, "filled by other layers"),
        (&[&plain, &plain], 2, "needs tokens of [1, 3], and a layer got [2, 3]"),
        (&[&plain, &short], 1, "6 tokens exceed the 4 rotary positions"),
        (&[&plain, &bidirectional], 1, "only if it is causal"),
    ];
    for (layers, batch, expected) in cases {
        let cache = &mut Cache::default();
        pass(cache, &[&plain, &plain], 1)?;
        assert_eq!(cache.len(), 3);
        let message = pass(cache, layers, batch).unwrap_err().to_string();
        assert!(message.contains(expected) && cache.is_empty(), "{message}");
    }
    Ok(())
}
