//! TensorBoard's event files. The few protobuf fields that scalars need are written by hand.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crc::{CRC_32_ISCSI, Crc};

use super::metrics::{Line, Rewards, Routing};
use crate::{Error, Result};

const FILE_PREFIX: &str = "events.out.tfevents.";
static CRC_32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

// Field numbers and values, from TensorFlow's event.proto and summary.proto.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const EVENT_SESSION_LOG: u8 = 7;
const SESSION_LOG_STATUS: u8 = 1;
const STATUS_START: u64 = 1;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE: u8 = 2;

/// The events of one start of a run.
pub(super) struct EventFile {
    file: File,
    path: PathBuf,
}

impl EventFile {
    /// Starts a file that makes readers drop the earlier files' points from `first_step` on.
    pub(super) fn create(run_dir: &Path, first_step: u64) -> Result<Self> {
        let folder = run_dir.join("tensorboard");
        let earlier = fs::create_dir_all(&folder).and_then(|()| fs::read_dir(&folder));
        let earlier = earlier.map_err(|cause| Error::writing(&folder, cause))?;
        // Readers go by the order of names, so count on from the last one: clocks may disagree.
        let number = |name: &str| name.strip_prefix(FILE_PREFIX)?.parse::<u32>().ok();
        let last = earlier.flatten().filter_map(|file| number(file.file_name().to_str()?)).max();
        let path = folder.join(format!("{FILE_PREFIX}{:06}", last.map_or(0, u64::from) + 1));
        let file = File::create(&path).map_err(|cause| Error::writing(&path, cause))?;
        let mut events = Self { file, path };
        events.write(event(0).bytes(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        let start = Message::default().integer(SESSION_LOG_STATUS, STATUS_START);
        events.write(event(first_step).bytes(EVENT_SESSION_LOG, &start.0))?;
        Ok(events)
    }

    pub(super) fn append(&mut self, line: &Line) -> Result<()> {
        let finite = scalars(line).into_iter().filter(|(_, value)| value.is_finite());
        let summary = finite.fold(Message::default(), |summary, (tag, value)| {
            let scalar = Message::default().bytes(VALUE_TAG, tag.as_bytes());
            summary.bytes(SUMMARY_VALUE, &scalar.float(VALUE_SIMPLE, value as f32).0)
        });
        self.write(event(line.step()).bytes(EVENT_SUMMARY, &summary.0))
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::writing(&self.path, cause))
    }

    fn write(&mut self, event: Message) -> Result<()> {
        self.file.write_all(&framed(&event.0)).map_err(|cause| Error::writing(&self.path, cause))
    }
}

fn scalars(line: &Line) -> Vec<(String, f64)> {
    match line {
        Line::Step(metrics) => {
            let values = [
                ("loss", Some(metrics.loss)),
                ("grad_norm", Some(metrics.grad_norm)),
                ("learning_rate", Some(metrics.learning_rate)),
                ("tokens_per_second", Some(metrics.tokens_per_second)),
                ("peak_bytes", metrics.peak_bytes.iter().max().map(|&bytes| bytes as f64)),
                ("loss_scale", metrics.loss_scale),
                ("skipped", metrics.skipped.then_some(1.0)),
                ("tokens_seen", Some(metrics.tokens_seen as f64)),
                ("epoch", Some(metrics.epoch)),
            ];
            let values = values.into_iter().filter_map(|(tag, value)| Some((tag, value?)));
            let rewards = metrics.rewards.into_iter().flat_map(Rewards::named);
            let routing = metrics.routing.into_iter().flat_map(Routing::named);
            values
                .chain(rewards)
                .chain(routing)
                .map(|(tag, value)| (tag.to_owned(), value))
                .collect()
        }
        Line::Validation(metrics) => {
            let sources =
                metrics.sources().map(|(name, loss)| (format!("validation_loss/{name}"), loss));
            let rewards = metrics.rewards().into_iter().flat_map(Rewards::named);
            let whole = [("loss", metrics.validation_loss)].into_iter().chain(rewards);
            sources.chain(whole.map(|(tag, value)| (format!("validation_{tag}"), value))).collect()
        }
    }
}

fn event(step: u64) -> Message {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Message::default().double(EVENT_WALL_TIME, now.as_secs_f64()).integer(EVENT_STEP, step)
}

/// A record: the length and the data, each followed by its masked checksum.
pub(super) fn framed(data: &[u8]) -> Vec<u8> {
    let masked = |bytes| CRC_32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked(&length).to_le_bytes(), data, &masked(data).to_le_bytes()].concat()
}

/// A protobuf message whose field numbers are all below 16.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u8, value: u64) -> Self {
        self.key(field, 0).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.key(field, 1).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, value: &[u8]) -> Self {
        self.key(field, 2).varint(value.len() as u64).raw(value)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.key(field, 5).raw(&value.to_le_bytes())
    }

    fn key(self, field: u8, wire_type: u8) -> Self {
        self.raw(&[field << 3 | wire_type])
    }

    fn varint(self, value: u64) -> Self {
        match value {
            ..0x80 => self.raw(&[value as u8]),
            _ => self.raw(&[value as u8 | 0x80]).varint(value >> 7),
        }
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}
