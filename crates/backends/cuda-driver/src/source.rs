/// A `.cu` file, as a build script embeds it.
#[derive(Clone, Copy, Debug)]
pub struct KernelSource {
    pub file: &'static str,
    pub text: &'static str,
    /// The name and text of each `.cuh` file beside it.
    pub headers: &'static [(&'static str, &'static str)],
}

impl KernelSource {
    /// The kernels that its `EXPORT` lines name, without spaces.
    pub fn exports(&self) -> impl Iterator<Item = String> {
        let lines = self.text.lines().filter(|line| line.starts_with("EXPORT("));
        lines.flat_map(|line| line.split("EXPORT(").filter_map(|rest| Some(rest.split_once(')')?.0.replace(' ', ""))))
    }
}
