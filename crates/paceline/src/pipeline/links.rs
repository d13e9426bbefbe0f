//! The tensors on their way between stages.

use std::collections::{HashMap, VecDeque};

use paceline_device::Buffer;
use paceline_device::transport::{Operation, Pending};
use paceline_schedule::{Stage, StageMap, Transfer};

use super::boundary::{self, Boundary};
use crate::{Device, Error, Group, Result, Tensor};

/// Activations, or their gradients. A gradient can be absent, which is not zero.
pub(super) type Cargo = Vec<Option<Tensor>>;
/// What a cargo looks like.
pub(super) type Forms = Vec<Option<Boundary>>;

/// One rank's links to the stages before and after its own.
pub(super) struct Links {
    map: StageMap,
    group: Group,
    device: Device,
    /// Receives that have not started, in order, with their forms if those need no header.
    ///
    /// Reading a header makes the host wait, and a receive is started a whole action early. So one
    /// that needs a header is put off until it is used or a later transfer has to start.
    put_off: VecDeque<(Transfer, Option<Forms>)>,
    /// What has been made here or is being received.
    cargo: HashMap<Transfer, (Cargo, Option<Pending>)>,
    sends: HashMap<Transfer, Vec<Pending>>,
}

fn buffers(cargo: &Cargo) -> Vec<Buffer> {
    cargo.iter().flatten().map(|tensor| tensor.buffer.clone()).collect()
}

impl Links {
    pub fn new(map: StageMap, group: &Group, device: &Device) -> Self {
        let (group, device) = (group.clone(), device.clone());
        Self {
            map,
            group,
            device,
            put_off: VecDeque::new(),
            cargo: HashMap::new(),
            sends: HashMap::new(),
        }
    }

    /// Whether `stage` is on another rank.
    pub fn is_remote(&self, stage: Stage) -> bool {
        self.map.rank_of(stage).0 != self.group.rank()
    }

    /// Holds what an action has made, for a send or for the next stage of this rank.
    pub fn put(&mut self, transfer: Transfer, cargo: Cargo) {
        self.cargo.insert(transfer, (cargo, None));
    }

    /// Takes the cargo of `transfer`, once it has arrived.
    pub fn take(&mut self, transfer: Transfer) -> Result<Cargo> {
        while self.put_off.iter().any(|(other, _)| *other == transfer) {
            self.start_next_receive()?;
        }
        let missing =
            || Error::invalid("pipeline", format!("{transfer} are needed before they are made"));
        let (cargo, pending) = self.cargo.remove(&transfer).ok_or_else(missing)?;
        pending.map_or(Ok(()), Pending::wait).map(|()| cargo)
    }

    /// Starts sending the cargo of `transfer`: in the `stated` forms, or else after a header.
    pub fn start_send(&mut self, transfer: Transfer, stated: Option<Forms>) -> Result<()> {
        while !self.put_off.is_empty() {
            self.start_next_receive()?;
        }
        let mut cargo = self.take(transfer)?;
        let operation = Operation::SendTo(self.map.rank_of(transfer.to).0);
        let mut pending = Vec::new();
        if let Some(forms) = stated {
            // The receiver expects every stated gradient, so one that is absent goes as zeros.
            let fill = |(tensor, form): (Option<Tensor>, Option<Boundary>)| {
                let zeros =
                    |form: Boundary| Tensor::filled(&self.device, form.dtype, &form.shape, 0.0);
                form.map(|form| tensor.map_or_else(|| zeros(form), Ok)).transpose()
            };
            cargo = cargo.into_iter().zip(forms).map(fill).collect::<Result<_>>()?;
        } else {
            let forms: Forms =
                cargo.iter().map(|tensor| tensor.as_ref().map(Boundary::of)).collect();
            let header = boundary::write_header(&self.device, &forms)?;
            pending.push(self.group.start_for(
                operation,
                &[header],
                &format_args!("to take {transfer}"),
            )?);
        }
        pending.push(self.group.start_for(
            operation,
            &buffers(&cargo),
            &format_args!("to take {transfer}"),
        )?);
        self.sends.insert(transfer, pending);
        Ok(())
    }

    pub fn finish_send(&mut self, transfer: Transfer) -> Result<()> {
        self.sends.remove(&transfer).into_iter().flatten().try_for_each(Pending::wait)
    }

    /// Starts receiving the cargo of `transfer`, or arranges to.
    pub fn start_receive(&mut self, transfer: Transfer, stated: Option<Forms>) -> Result<()> {
        self.put_off.push_back((transfer, stated));
        while self.put_off.front().is_some_and(|(_, stated)| stated.is_some()) {
            self.start_next_receive()?;
        }
        Ok(())
    }

    fn start_next_receive(&mut self) -> Result<()> {
        let Some((transfer, stated)) = self.put_off.pop_front() else { return Ok(()) };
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
        let cargo: Cargo =
            forms.into_iter().map(|form| form.map(room).transpose()).collect::<Result<_>>()?;
        let pending = receive(&buffers(&cargo))?;
        self.cargo.insert(transfer, (cargo, Some(pending)));
        Ok(())
    }
}
