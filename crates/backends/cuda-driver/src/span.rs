/// A run of a device's memory. Only an arena and the parts cut from it are spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceSpan {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl DeviceSpan {
    /// A kernel sees it as a null pointer.
    pub const NULL: Self = Self { address: 0, bytes: 0 };

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// Panics past the end, as a slice does.
    #[track_caller]
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "{offset} + {bytes} is past {}", self.bytes);
        Self { address: self.address + offset as u64, bytes }
    }

    #[track_caller]
    pub fn first(self, bytes: usize) -> Self {
        self.part(0, bytes)
    }

    #[track_caller]
    pub fn skip(self, bytes: usize) -> Self {
        self.part(bytes, self.bytes.saturating_sub(bytes))
    }

    /// From the first address that is a multiple of `alignment`.
    pub fn aligned(self, alignment: usize) -> Self {
        self.skip(((self.address.next_multiple_of(alignment as u64) - self.address) as usize).min(self.bytes))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    pub(crate) fn end(self) -> u64 {
        self.address + self.bytes as u64
    }
}
