//! What is missing or too old is named, with its cure.

use super::*;

#[test]
fn a_sound_host_is_described() {
    let mock = Mock::new();
    let platform = mock.load().unwrap();
    assert_eq!(platform.describe(), "CUDA 13.0, NVRTC 13.0, cuBLASLt 13.1");
    platform.group_id().unwrap();
    assert!(platform.describe().ends_with(", NCCL 2.28"));
    let [_, card] = platform.cards() else { panic!() };
    assert_eq!((&*card.name, card.capability, card.multiprocessors), ("Mock 1", (8, 6), 28));
    // An RTX 3060's clock and bus.
    assert_eq!((card.bandwidth / 1e9).round(), 360.0);
    refused(platform.open(2), ["there is no GPU 2"]);
}

#[test]
fn each_missing_library_is_named() {
    let cures = ["install NVIDIA's driver", "nvidia-cuda-nvrtc==13", "nvidia-cublas==13", "nvidia-nccl-cu13"];
    for (file, cure) in FILES.into_iter().zip(cures) {
        let mock = Mock::new();
        fs::remove_file(mock.path(file)).unwrap();
        refused(mock.load().and_then(|platform| platform.group_id()), [file, cure, "PLIMSOLL_CUDA_LIBRARIES"]);
        assert_eq!(mock.load().is_ok(), file.contains("nccl"));
        fs::write(mock.path(file), [0; 99]).unwrap();
        refused(mock.load().and_then(|platform| platform.group_id()), ["will not do", "ELF", cure]);
    }
}

#[test]
fn old_libraries_and_cards_are_refused() {
    let faults = [
        ("driver_version", 12020, ["version 12.2", "550 or later"]),
        ("driver_version", 12040, ["(libnvrtc.so.12)", "nvidia-cuda-nvrtc-cu12"]),
        ("init_status", 100, ["no device", "CUDA_VISIBLE_DEVICES"]),
        ("init_status", 803, ["803", "reboot"]),
        ("init_status", 999, ["cuInit failed", "999"]),
        ("card_count", 0, ["no device", "nvidia-smi"]),
        ("capability", 75, ["Mock 0 has compute capability 7.5", "--device cpu"]),
        ("capability", 140, ["cannot compile for the Mock 0", "pip install"]),
        ("nvrtc_version", 118, ["version 11.8", "12.0 or later"]),
        ("nccl_version", 22105, ["version 2.21", "2.22 or later"]),
    ];
    for (variable, value, words) in faults {
        let mock = Mock::new();
        let platform = mock.set(variable, value).load();
        refused(platform.and_then(|platform| platform.open(0).and(platform.group_id())), words);
    }
    refused(Mock::new().set("capability", 120).set("blas_version", 120405).load(), ["cuBLASLt", "12.8 or later"]);

    let mock = Mock::new();
    fs::write(mock.path("mock.so"), build("-DINCOMPLETE")).unwrap();
    refused(mock.load().unwrap().group_id(), ["too old to have ncclAllGather"]);
}

#[test]
fn a_wheel_stands_in_for_a_copy_that_is_too_old() {
    let (system, wheel) = (Mock::new(), Mock::new());
    fs::create_dir_all(wheel.path("nvidia/cu13")).unwrap();
    symlink(wheel.0.path(), wheel.path("nvidia/cu13/lib")).unwrap();
    let wheels = search::wheels_under(["".into(), "/absent".into(), wheel.0.path().into()]);
    assert_eq!(wheels, [wheel.path("nvidia/cu13/lib")]);
    wheel.set("blas_version", 130500);
    let platform = system.set("capability", 120).set("nvrtc_version", 124).load_with_wheels(wheels).unwrap();
    assert_eq!(platform.describe(), "CUDA 13.0, NVRTC 13.0, cuBLASLt 13.1");
}

#[test]
fn a_host_with_no_card_of_ours_is_told_from_one_that_lacks_a_library() {
    let failure = |mock: &Mock| mock.load().and_then(|platform| platform.open(0).and(platform.group_id())).unwrap_err();
    for (variable, value) in [("init_status", 100), ("card_count", 0), ("capability", 75)] {
        assert!(matches!(failure(Mock::new().set(variable, value)), Error::NoCard(_)), "{variable}");
    }
    for (variable, value) in
        [("driver_version", 12020), ("init_status", 803), ("capability", 140), ("nvrtc_version", 118)]
    {
        assert!(matches!(failure(Mock::new().set(variable, value)), Error::NoLibrary(_)), "{variable}");
    }
    for file in FILES {
        let mock = Mock::new();
        fs::remove_file(mock.path(file)).unwrap();
        assert!(matches!((failure(&mock), file == FILES[0]), (Error::NoCard(_), true) | (Error::NoLibrary(_), false)));
    }
}
