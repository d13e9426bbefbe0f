//! What crosses from one stage to the next, and how a rank tells another what to expect.

use paceline_device::Buffer;

use crate::{DType, Device, Error, Result, Tensor};

/// The length of a header, in `i32`. It is fixed, so that it can be received without a header.
const HEADER_LEN: usize = 512;
const DTYPES: [DType; 6] =
    [DType::F32, DType::BF16, DType::F16, DType::F8E4M3, DType::F8E5M2, DType::I32];
/// Stands in a header for the type of a gradient that is absent.
const ABSENT: i32 = -1;

/// The form of one tensor that a stage hands to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Boundary {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The type of its elements, and of its gradient's.
    pub dtype: DType,
    /// Whether a gradient comes back for it in training.
    pub tracked: bool,
}

impl Boundary {
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), dtype: tensor.dtype(), tracked: tensor.is_tracked() }
    }

    /// Whether `tensor` can travel in this form without losing its gradient.
    pub(super) fn admits(&self, tensor: &Tensor) -> bool {
        self.shape == tensor.shape()
            && self.dtype == tensor.dtype()
            && (self.tracked || !tensor.is_tracked())
    }
}

/// Room for a header.
pub(super) fn header_room(device: &Device) -> Result<Buffer> {
    device.0.allocate(DType::I32, HEADER_LEN)
}

/// A header: the number of tensors, and for each its type, whether it is tracked, and its shape.
pub(super) fn write_header(device: &Device, forms: &[Option<Boundary>]) -> Result<Buffer> {
    let mut words = vec![i32::try_from(forms.len()).ok()];
    for form in forms {
        let Some(Boundary { shape, dtype, tracked }) = form else {
            words.push(Some(ABSENT));
            continue;
        };
        words.push(DTYPES.iter().position(|known| known == dtype).map(|code| code as i32));
        words.push(Some(i32::from(*tracked)));
        words.extend([shape.len()].iter().chain(shape).map(|&len| i32::try_from(len).ok()));
    }
    let words =
        words.into_iter().collect::<Option<Vec<i32>>>().filter(|words| words.len() <= HEADER_LEN);
    let mut words = words.ok_or_else(|| {
        let reason = format!(
            "{} tensors are too many or too long to cross between ranks; join or reshape some",
            forms.len()
        );
        Error::invalid("pipeline", reason)
    })?;
    words.resize(HEADER_LEN, 0);
    let header = header_room(device)?;
    header.write(&words).map(|()| header)
}

/// Reads a header back, which waits for the device.
pub(super) fn read_header(header: &Buffer) -> Result<Vec<Option<Boundary>>> {
    let mut words = header.read::<i32>()?.into_iter();
    let mut parse = || {
        let count = words.next()?;
        let form = |_| match words.next()? {
            ABSENT => Some(None),
            code => {
                let (dtype, tracked) =
                    (*DTYPES.get(usize::try_from(code).ok()?)?, words.next()? != 0);
                let axes = words.next()?;
                let shape = (0..axes)
                    .map(|_| usize::try_from(words.next()?).ok())
                    .collect::<Option<_>>()?;
                Some(Some(Boundary { shape, dtype, tracked }))
            }
        };
        (0..count).map(form).collect::<Option<Vec<_>>>()
    };
    parse().ok_or_else(|| {
        Error::Transport("the ranks of a pipeline do not run the same step".to_owned())
    })
}
