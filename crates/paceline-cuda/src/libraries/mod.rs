//! Products through cuBLASLt and attention through cuDNN.
//!
//! A library is given exactly the workspace that our rules allow, and only an algorithm that fits is
//! taken. It may refuse a kernel, which the back end then runs on a general kernel of ours.

pub(crate) mod attention;
pub(crate) mod matmul;
mod refusal;

pub(crate) use attention::Cudnn;
pub(crate) use matmul::CublasLt;
use refusal::Offer;
pub(crate) use refusal::Warnings;
