use plimsoll_hub::Error;
use serde_json::{Map, json};

/// A safetensors file of (name, type, shape, bytes).
pub fn safetensors(tensors: &[(&str, &str, &[usize], &[u8])]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    for &(name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    with_header(&json!(header).to_string(), &data)
}

pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[track_caller]
pub fn fails<T>(result: Result<T, Error>, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("no error with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{words:?} in: {message}");
    error
}
