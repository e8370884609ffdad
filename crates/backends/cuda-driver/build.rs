mod embed;

fn main() {
    embed::kernels("kernels", "probes");
    #[cfg(feature = "cuda-sim")]
    {
        embed::kernels("tests/kernels", "planted");
        let files = ["shim/fibers.cpp", "shim/memory.cpp", "shim/warp.cpp"];
        embed::host_build().opt_level(2).flag("-ftls-model=initial-exec").files(files).compile("plimsoll_shim");
    }
}
