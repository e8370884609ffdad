use std::thread;
use std::time::Duration;

use super::*;
use crate::selftest::{self, PROBES};
use crate::{KernelSource, Matmul, Number, args};

#[test]
fn products_are_right_in_column_major_terms_and_a_failed_kernel_shows() {
    let mock = Mock::new();
    let passed = selftest::primitives(&*mock.device()).unwrap().into_iter().filter(|&(_, passed)| passed);
    // The mock runs no kernel.
    assert_eq!(passed.collect::<Vec<_>>(), [("cuBLASLt", true)]);
    assert_eq!(mock.get("live"), 0);
}

#[test]
fn a_plan_is_kept_for_its_shape_and_alignment() {
    let mock = Mock::new();
    let device = mock.device();
    let [x, weight, out, workspace] = [(); 4].map(|()| device.arena(1024).unwrap());
    let number = Number::Bf16;
    let matmul = Matmul { rows: 2, inputs: 8, outputs: 8, x, weight, bias: None, added: None, out, number, workspace };
    for (skipped, plans) in [(0, 1), (512, 1), (16, 2), (48, 2), (2, 3)] {
        device.matmul(&Matmul { x: x.skip(skipped), ..matmul }).unwrap();
        assert_eq!(mock.get("plans"), plans);
    }
    mock.set("no_algorithm", 1);
    refused(device.matmul(&Matmul { rows: 3, ..matmul }), ["no algorithm", "[3, 8, 8]"]);
}

#[test]
fn any_thread_may_use_a_device_and_drop_it() {
    let mock = Mock::new();
    let device = mock.device();
    let (values, mut pinned) = (device.arena(4).unwrap(), device.pinned(6).unwrap());
    refused(device.arena(1 << 30), ["out of memory in taking 1073741824 bytes"]);
    refused(device.pinned(1 << 30), ["cannot pin"]);
    let work = move || {
        assert_eq!(device.memory().unwrap().free_bytes, 1 << 29);
        let launch = device.kernel(&PROBES, "barriers").unwrap().over([2, 3, 4], 128).shared(16);
        assert_eq!(device.time(&mut || device.launch(launch, args![values, 77])).unwrap(), Duration::from_millis(250));
        device.fill(values, 9).unwrap();
        pinned.download(values, 1).unwrap();
        assert_eq!(pinned.bytes().unwrap(), [0, 9, 9, 9, 9, 0]);
        drop(pinned);
        device.begin_capture().unwrap();
    };
    thread::spawn(work).join().unwrap();
    assert_eq!(
        ["second_parameter", "last_count", "most_dynamic", "live"].map(|name| mock.get(name)),
        [77, 23_412_816, 101_000, 0]
    );
}

#[test]
fn a_file_is_compiled_once_for_each_text_and_architecture() {
    let mock = Mock::new();
    let compilations = |source: &KernelSource| {
        let device = mock.set("compiled", 0).device();
        source.exports().for_each(|name| _ = device.kernel(source, &name).unwrap());
        mock.get("compiled")
    };
    assert_eq!([compilations(&PROBES), compilations(&PROBES)], [1, 0]);

    let file = fs::read_dir(mock.path("cache")).unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&file).unwrap();
    for length in [0, whole.len() - 1] {
        fs::write(&file, &whole[..length]).unwrap();
        assert_eq!([compilations(&PROBES), compilations(&PROBES)], [1, 0]);
    }
    assert_eq!(compilations(&KernelSource { text: "EXPORT(lanes)", ..PROBES }), 1);
    assert_eq!(compilations(&KernelSource { headers: &[("new.cuh", "")], ..PROBES }), 1);
    for (capability, count, architecture) in [(89, 0, 86), (121, 1, 120), (80, 1, 80)] {
        mock.set("capability", capability);
        assert_eq!((compilations(&PROBES), mock.get("compiled_for")), (count, architecture));
    }

    fs::remove_dir_all(mock.path("cache")).unwrap();
    fs::write(mock.path("cache"), "not a folder").unwrap();
    assert_eq!([compilations(&PROBES), compilations(&PROBES)], [1, 1]);
}
