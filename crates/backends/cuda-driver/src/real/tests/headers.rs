//! Our declarations against NVIDIA's own.

use std::fmt::Write;

use super::*;

/// A parameter is known by its size, and a pointer also by the size of what it points to, or zero if that is opaque.
const PRELUDE: &str = "
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cublasLt.h>
#include <nccl.h>
#include <nvrtc.h>
#include <type_traits>
template <class T, class = void> constexpr int target = 0;
template <class T> constexpr int target<T*, std::enable_if_t<!std::is_void_v<T> && (sizeof(T) > 0)>> = sizeof(T);
template <> constexpr int target<cublasLtMatmulDesc_t> = 0;
template <> constexpr int target<cublasLtMatrixLayout_t> = 0;
template <> constexpr int target<cublasLtMatmulPreference_t> = 0;
template <int...> struct Shape;
template <class T> constexpr int code = 1000 * sizeof(T) + target<T>;
template <class... A, class R> Shape<code<R>, code<A>...>* shape(R (*)(A...));
";

fn size(name: &str) -> usize {
    match name {
        "c_void" => 0,
        "u8" | "c_char" => 1,
        "c_int" | "c_uint" | "f32" => 4,
        "[u64; 8]" => 64,
        "Heuristic" => size_of::<Heuristic>(),
        "LaunchConfig" => size_of::<LaunchConfig>(),
        "GroupId" => size_of::<GroupId>(),
        _ => 8,
    }
}

#[test]
#[ignore = "needs the headers of the driver, NVRTC, cuBLASLt and NCCL, in the folders of NVIDIA_HEADERS"]
fn every_function_and_constant_is_as_its_header_has_it() {
    let mut code = String::from(PRELUDE);
    for (name, value) in CONSTANTS {
        writeln!(code, "static_assert({name} == {value});").unwrap();
    }
    writeln!(code, "static_assert(sizeof(CUlaunchAttribute) == {});", size_of::<LaunchAttribute>()).unwrap();
    for (name, types) in FUNCTIONS {
        let shape = types.iter().map(|name| {
            let target = name.strip_prefix("*mut").or(name.strip_prefix("*const"));
            (1000 * size(name) + target.map_or(0, |target| size(target.trim()))).to_string()
        });
        writeln!(code, "Shape<{}>* is_{name} = shape({name});", shape.collect::<Vec<_>>().join(", ")).unwrap();
    }
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("check.cpp");
    fs::write(&file, code).unwrap();
    // Setting CPATH for Cargo itself would rebuild every crate that has C in it.
    let mut compiler = Command::new("c++");
    compiler.env("CPATH", std::env::var_os("NVIDIA_HEADERS").unwrap_or_default());
    assert!(compiler.args(["-std=c++17", "-fsyntax-only", "-w"]).arg(file).status().unwrap().success());
}
