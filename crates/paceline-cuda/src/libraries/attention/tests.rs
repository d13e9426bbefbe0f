//! Asks cuDNN about our graphs on cards that are only described.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use paceline_device::DType;

use super::cudnn::Descriptor;
use super::*;

/// The workspace of cuDNN's first choice for `pattern`, if it has one.
fn first_choice(pattern: Pattern, architecture: u32) -> Result<Option<usize>> {
    let shared = match architecture {
        80 => 166912,
        89 => 101376,
        _ => 232448,
    };
    let json = format!(
        r#"{{"maxGridSize":[2147483647,65535,65535],"maxBlockSize":[1024,1024,64],"regsPerBlock":65536,
        "multiProcessorCount":132,"warpSize":32,"maxSharedMemoryPerBlock":49152,
        "maxSharedMemoryPerBlockOptin":{shared},"reservedSharedMemoryPerBlock":1024,
        "maxRegistersPerSM":65536,"maxCtasPerSM":32,"maxThreadsPerBlock":1024,"maxThreadsPerSM":2048,
        "pciDeviceId":6,"isTccDriver":0,"supportCoopLaunch":1,"totalGlobalMem":85017493504,
        "smClockRateKHz":1980000,"memClockRateKHz":2619000,"l2CacheSize":52428800,"cudaDeviceId":0,
        "deviceVer":{architecture}0,"driverVer":13000,"deviceName":"described"}}{}"#,
        '\0'
    );
    let card = Descriptor::new(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)?
        .set_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, json.as_bytes())?
        .finalize()?;
    let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, card.raw)?;
    let graph = pattern.graph()?;
    let (_whole, configurations) = graph
        .configurations(Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?, heuristic)?;
    let first = configurations.into_iter().next();
    first.map(|first| first.size(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE)).transpose()
}

fn patterns(architecture: u32) -> Vec<(Pattern, usize)> {
    let shapes = [
        [16, 2048, 9, 3, 64],
        [8, 2048, 32, 8, 64],
        [2, 4096, 32, 8, 128],
        [1, 8192, 28, 4, 128],
        [4, 1024, 12, 12, 64],
        [3, 203, 6, 1, 80],
        [64, 35, 2, 2, 32],
    ];
    let kinds = [
        (DType::BF16, Entries::Sequences, true, None),
        (DType::F16, Entries::Sequences, false, None),
        (DType::BF16, Entries::SequencesWithLengths, false, None),
        (DType::BF16, Entries::Sequences, true, Some(20)),
        (DType::BF16, documents_on(architecture), true, None),
        (DType::F16, documents_on(architecture), true, Some(20)),
    ];
    let mut patterns = Vec::new();
    for [batch, sequence, heads, kv_heads, head_dim] in shapes {
        let whole = Heads { batch, sequence, heads, kv_heads, head_dim };
        for (dtype, entries, causal, window) in kinds {
            for pass in [Pass::Forward, Pass::AtomicBackward, Pass::RepeatableBackward] {
                let layout = AttentionLayout::of_shape(whole, entries, pass);
                let parts = match entries {
                    Entries::PaddedDocuments => {
                        [2, sequence].map(|it| padded_part(whole, it)).into()
                    }
                    _ => vec![layout.part],
                };
                for part in parts {
                    let scale = whole.usual_scale().to_bits();
                    let pattern =
                        Pattern { pass, dtype, whole, part, entries, scale, causal, window };
                    patterns.push((pattern, layout.bytes - layout.library));
                }
            }
        }
    }
    patterns
}

#[test]
#[ignore = "needs cuDNN, and a driver or its stub"]
fn cudnn_fuses_every_graph_within_our_workspace() {
    crate::compiler::Nvrtc::get().unwrap();
    let version = Cudnn::usable().unwrap().version();
    let is_repeatable_packed =
        |it: Pattern| it.entries.are_documents() && it.pass == Pass::RepeatableBackward;
    let mut failures = Vec::new();
    for architecture in [80, 89, 90, 100] {
        for (pattern, room) in patterns(architecture) {
            let outcome = check_support(&pattern, architecture, version)
                .map(|()| first_choice(pattern, architecture));
            match outcome {
                Ok(Ok(Some(wanted))) if wanted <= room => {}
                Err(_) if architecture != 90 && is_repeatable_packed(pattern) => {}
                Err(_) if version < 91801 && pattern.entries == Entries::PaddedDocuments => {}
                other => {
                    failures.push(format!("sm_{architecture} {pattern:?}: {other:?} for {room}"))
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
