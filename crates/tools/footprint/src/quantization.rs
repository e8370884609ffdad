//! What a checkpoint's quantised tensors take.

use plimsoll_families::{Quantization, Scheme, Spelling};

use crate::{Error, Format, Role, Tensor};

pub(crate) fn apply(quantization: &Quantization, tensors: &mut [Tensor]) -> Result<(), Error> {
    if !quantization.is_known() {
        return Err(Error::NeedsHeaders(format!("its quantisation, {:?}, is not known", quantization.method)));
    }
    for tensor in tensors.iter_mut().filter(|tensor| matches!(tensor.role, Role::Experts | Role::Linear)) {
        tensor.format = quantization.scheme(&tensor.name, tensor.role == Role::Experts).map(format);
    }
    Ok(())
}

fn format(scheme: Scheme) -> Format {
    let (bits, group) = (scheme.bits as u64, scheme.group.map(|group| group as u64));
    match (scheme.rows, group) {
        _ if scheme.spelling == Spelling::BitsAndBytes => Format::NF4,
        (Some(rows @ 2..), Some(block_columns)) => Format { block_rows: rows as u64, block_columns, ..Format::BYTE },
        (_, Some(group)) if scheme.float => Format::grouped(bits, group, 8),
        (_, None) if bits == 8 && scheme.spelling == Spelling::Beside => Format::BYTE,
        _ => Format::integer(bits, group, scheme.zeros),
    }
}
