//! What a checkpoint's quantised tensors take.

use plimsoll_families::{Quantization, Scheme, Spelling};

use crate::{Error, QuantFormat, WeightRole, WeightSizes};

pub(crate) fn apply(quantization: &Quantization, tensors: &mut [WeightSizes]) -> Result<(), Error> {
    if !quantization.is_known() {
        return Err(Error::NeedsHeaders(format!("its quantisation, {:?}, is not known", quantization.method)));
    }
    for tensor in tensors.iter_mut().filter(|tensor| matches!(tensor.role, WeightRole::Experts | WeightRole::Linear)) {
        tensor.format = quantization.scheme(&tensor.name, tensor.role == WeightRole::Experts).map(format);
    }
    Ok(())
}

fn format(scheme: Scheme) -> QuantFormat {
    let (bits, group) = (scheme.bits as u64, scheme.group.map(|group| group as u64));
    match (scheme.rows, group) {
        _ if scheme.spelling == Spelling::BitsAndBytes => QuantFormat::NF4,
        (Some(rows @ 2..), Some(block_columns)) => {
            QuantFormat { block_rows: rows as u64, block_columns, ..QuantFormat::BYTE }
        }
        (_, Some(group)) if scheme.float => QuantFormat::grouped(bits, group, 8),
        (_, None) if bits == 8 && scheme.spelling == Spelling::Beside => QuantFormat::BYTE,
        _ => QuantFormat::integer(bits, group, scheme.zeros),
    }
}
