//! The tensors on their way between stages.

use std::collections::{HashMap, VecDeque};

use paceline_device::Buffer;
use paceline_device::transport::{Collectives, Operation, Pending};
use paceline_schedule::{Stage, StageMap, Transfer};

use super::boundary::{self, Boundary};
use crate::{Device, Error, Group, Result, Tensor};

/// Activations, or their gradients. A gradient can be absent, which is not zero.
pub(super) type Payload = Vec<Option<Tensor>>;
/// What a payload looks like.
pub(super) type Forms = Vec<Option<Boundary>>;

/// One rank's links to the stages before and after its own.
pub(super) struct Links {
    map: StageMap,
    group: Group,
    device: Device,
    /// Receives that have not started, in order, with their forms if those need no header.
    ///
    /// Reading a header makes the host wait, and a receive is started a whole action early. So one
    /// that needs a header is postponed until it is used or a later transfer has to start.
    postponed: VecDeque<(Transfer, Option<Forms>)>,
    /// What has been made here or is being received.
    payload: HashMap<Transfer, (Payload, Option<Pending>)>,
    sends: HashMap<Transfer, Vec<Pending>>,
}

fn buffers(payload: &Payload) -> Vec<Buffer> {
    payload.iter().flatten().map(|tensor| tensor.buffer.clone()).collect()
}

impl Links {
    pub fn new(map: StageMap, group: &Group, device: &Device) -> Self {
        let (group, device) = (group.clone(), device.clone());
        Self {
            map,
            group,
            device,
            postponed: VecDeque::new(),
            payload: HashMap::new(),
            sends: HashMap::new(),
        }
    }

    /// Whether `stage` is on another rank.
    pub fn is_remote(&self, stage: Stage) -> bool {
        self.map.rank_of(stage).0 != self.group.rank()
    }

    /// Holds what an action has made, for a send or for the next stage of this rank.
    pub fn put(&mut self, transfer: Transfer, payload: Payload) {
        self.payload.insert(transfer, (payload, None));
    }

    /// Takes the payload of `transfer`, once it has arrived.
    pub fn take(&mut self, transfer: Transfer) -> Result<Payload> {
        while self.postponed.iter().any(|(other, _)| *other == transfer) {
            self.start_next_receive()?;
        }
        let missing =
            || Error::invalid("pipeline", format!("{transfer} are needed before they are made"));
        let (payload, pending) = self.payload.remove(&transfer).ok_or_else(missing)?;
        pending.map_or(Ok(()), Pending::wait).map(|()| payload)
    }

    /// Starts sending the payload of `transfer`: in the `stated` forms, or else after a header.
    pub fn start_send(&mut self, transfer: Transfer, stated: Option<Forms>) -> Result<()> {
        while !self.postponed.is_empty() {
            self.start_next_receive()?;
        }
        let mut payload = self.take(transfer)?;
        let operation = Operation::SendTo(self.map.rank_of(transfer.to).0);
        let mut pending = Vec::new();
        if let Some(forms) = stated {
            // The receiver expects every stated gradient, so one that is absent goes as zeros.
            let fill = |(tensor, form): (Option<Tensor>, Option<Boundary>)| {
                let zeros =
                    |form: Boundary| Tensor::filled(&self.device, form.dtype, &form.shape, 0.0);
                form.map(|form| tensor.map_or_else(|| zeros(form), Ok)).transpose()
            };
            payload = payload.into_iter().zip(forms).map(fill).collect::<Result<_>>()?;
        } else {
            let forms: Forms =
                payload.iter().map(|tensor| tensor.as_ref().map(Boundary::of)).collect();
            let header = boundary::write_header(&self.device, &forms)?;
            pending.push(self.group.start_for(
                operation,
                &[header],
                &format_args!("to take {transfer}"),
            )?);
        }
        pending.push(self.group.start_for(
            operation,
            &buffers(&payload),
            &format_args!("to take {transfer}"),
        )?);
        self.sends.insert(transfer, pending);
        Ok(())
    }

    pub fn finish_send(&mut self, transfer: Transfer) -> Result<()> {
        self.sends.remove(&transfer).into_iter().flatten().try_for_each(Pending::wait)
    }

    /// Starts receiving the payload of `transfer`, or arranges to.
    pub fn start_receive(&mut self, transfer: Transfer, stated: Option<Forms>) -> Result<()> {
        self.postponed.push_back((transfer, stated));
        while self.postponed.front().is_some_and(|(_, stated)| stated.is_some()) {
            self.start_next_receive()?;
        }
        Ok(())
    }

    fn start_next_receive(&mut self) -> Result<()> {
        let Some((transfer, stated)) = self.postponed.pop_front() else { return Ok(()) };
        let operation = Operation::ReceiveFrom(self.map.rank_of(transfer.from).0);
        let receive = |buffers: &[Buffer]| {
            self.group.start_for(operation, buffers, &format_args!("to send {transfer}"))
        };
        let forms = match stated {
            Some(forms) => forms,
            None => {
                let header = [boundary::header_room(&self.device)?];
                receive(&header)?.wait()?;
                boundary::read_header(&header[0])?
            }
        };
        let room = |form: Boundary| {
            let tensor = Tensor::empty(&self.device, form.dtype, &form.shape)?;
            Ok(if form.tracked { tensor.tracked() } else { tensor })
        };
        let payload: Payload =
            forms.into_iter().map(|form| form.map(room).transpose()).collect::<Result<_>>()?;
        let pending = receive(&buffers(&payload))?;
        self.payload.insert(transfer, (payload, Some(pending)));
        Ok(())
    }
}
