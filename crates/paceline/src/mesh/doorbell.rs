//! Lets one process of each machine look at the shared folder for all of them.
//!
//! The first to come listens on a socket that is named after the launch, and the others connect to
//! it. Nothing is sent. When any of them hangs up, however it has ended, all are hung up on, and from
//! then on each looks for itself. So does a process that finds no such socket.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

pub(super) enum Doorbell {
    Keeper(UnixListener, Vec<UnixStream>),
    Waiting(UnixStream),
    Alone,
}

#[cfg(target_os = "linux")]
fn address(launch: &str) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name(format!("paceline-{launch}"))
}

#[cfg(not(target_os = "linux"))]
fn address(_: &str) -> io::Result<SocketAddr> {
    Err(ErrorKind::Unsupported.into())
}

fn is_connected(mut stream: &UnixStream) -> bool {
    stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl Doorbell {
    pub fn join(launch: &str) -> Self {
        let joined = address(launch).and_then(|address| match UnixListener::bind_addr(&address) {
            Ok(listener) => {
                listener.set_nonblocking(true).map(|()| Self::Keeper(listener, Vec::new()))
            }
            Err(_) => {
                let stream = UnixStream::connect_addr(&address)?;
                stream.set_nonblocking(true).map(|()| Self::Waiting(stream))
            }
        });
        joined.unwrap_or(Self::Alone)
    }

    /// Whether this process has to look at the folder now. It must be asked regularly.
    pub fn must_look(&mut self) -> bool {
        let is_intact = match self {
            Self::Keeper(listener, others) => {
                let new = listener.incoming().map_while(Result::ok);
                others.extend(new.filter(|stream| stream.set_nonblocking(true).is_ok()));
                others.iter().all(is_connected)
            }
            Self::Waiting(stream) => is_connected(stream),
            Self::Alone => true,
        };
        if !is_intact {
            *self = Self::Alone;
        }
        !matches!(self, Self::Waiting(_))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_looks_until_any_has_gone() {
        for gone in 0..3 {
            let launch = format!("test-{}-{gone}", std::process::id());
            let mut bells = Vec::from([(); 3].map(|()| Doorbell::join(&launch)));
            let looks =
                |bells: &mut [Doorbell]| Vec::from_iter(bells.iter_mut().map(Doorbell::must_look));
            assert_eq!(looks(&mut bells), [true, false, false]);
            bells.remove(gone);
            assert_eq!(looks(&mut bells), [true, true]);
        }
    }
}
