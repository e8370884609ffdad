#![cfg(feature = "cuda-sim")]

mod groups;
mod kernels;
mod rules;

use std::fmt::Debug;
use std::sync::Arc;

use bytemuck::Pod;
use plimsoll_cuda_driver::{Device, DeviceSpan, KernelSource, Result, simulated};

include!(concat!(env!("OUT_DIR"), "/planted.rs"));

const CARD_BYTES: u64 = 64 << 20;

fn device(seed: u64) -> Arc<dyn Device> {
    simulated(1, CARD_BYTES, seed).open(0).unwrap()
}

fn put<T: Pod>(device: &dyn Device, values: &[T]) -> DeviceSpan {
    let (span, mut pinned) = (device.arena(size_of_val(values)).unwrap(), device.pinned(size_of_val(values)).unwrap());
    pinned.bytes().unwrap().copy_from_slice(bytemuck::cast_slice(values));
    pinned.upload(0, span).unwrap();
    span
}

fn get<T: Pod>(device: &dyn Device, span: DeviceSpan) -> Vec<T> {
    let mut pinned = device.pinned(span.bytes()).unwrap();
    pinned.download(span, 0).unwrap();
    bytemuck::cast_slice(pinned.bytes().unwrap()).to_vec()
}

#[track_caller]
fn refused(result: Result<impl Debug>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "no `{words}` in: {message}");
}
