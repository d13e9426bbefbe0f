//! Each release's documented interface, used as a program would use it. The compiler is the test:
//! if this does not build, a change has broken programs that were written against that release.
//! `docs/compatibility.md` says how a release gets its module.

#[allow(dead_code, deprecated, clippy::all)]
#[rustfmt::skip]
mod v0_1_0;
