//! What a launch is made of.

use std::ffi::c_void;
use std::mem;

use bytemuck::NoUninit;

use crate::DeviceSpan;

/// A loaded kernel of one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(pub(crate) usize);

/// A grid with no blocks does nothing. Blocks have one dimension, and whole warps.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub blocks: [usize; 3],
    pub threads: usize,
    /// What `dynamic_shared` points to.
    pub shared_bytes: usize,
}

/// A kernel's parameter. The simulator lets a kernel touch only the spans among them.
#[derive(Clone, Copy, Debug)]
pub enum Arg<'a> {
    DeviceSpan(DeviceSpan),
    Word(u32),
    Long(u64),
    /// A `repr(C)` struct that holds no pointers. As a field, it is aligned to 4 bytes.
    Struct(&'a [u8]),
    /// A struct of pointers and numbers, field by field.
    Fields(&'a [Arg<'a>]),
}

/// The [`Arg`]s of a launch: spans for pointers, `usize` and `bool` for `u32`, and other numbers as they are.
#[macro_export]
macro_rules! args {
    ($($arg:expr),* $(,)?) => { &[$($crate::Arg::from($arg)),*] };
}

/// A launch's arguments, copied.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaunchArguments {
    /// Each starts on a word of its own.
    words: Vec<u64>,
    pub sizes: Vec<Size>,
    pub spans: Vec<DeviceSpan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    Pointer,
    Bytes(usize),
}

impl LaunchArguments {
    pub fn new(args: &[Arg]) -> Self {
        let mut parameters = Self::default();
        for arg in args {
            let mut bytes = Vec::new();
            arg.append(&mut bytes, &mut parameters.spans);
            let size = if matches!(arg, Arg::DeviceSpan(_)) { Size::Pointer } else { Size::Bytes(bytes.len()) };
            let start = parameters.words.len();
            parameters.words.resize(start + size.words(), 0);
            bytemuck::cast_slice_mut(&mut parameters.words[start..])[..bytes.len()].copy_from_slice(&bytes);
            parameters.sizes.push(size);
        }
        parameters
    }

    /// Where each one is, which is how a launch takes them.
    pub fn pointers(&self) -> Vec<*const c_void> {
        let starts = self.sizes.iter().scan(0, |next, size| Some(mem::replace(next, *next + size.words())));
        starts.map(|start| self.words[start..].as_ptr().cast()).collect()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.words[..])
    }
}

impl Size {
    fn words(self) -> usize {
        match self {
            Self::Pointer => 1,
            Self::Bytes(bytes) => bytes.div_ceil(8),
        }
    }
}

impl Kernel {
    pub fn over(self, blocks: [usize; 3], threads: usize) -> Launch {
        Launch { kernel: self, blocks, threads, shared_bytes: 0 }
    }
}

impl Launch {
    pub fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

impl<'a> Arg<'a> {
    pub fn of(value: &'a impl NoUninit) -> Self {
        Self::Struct(bytemuck::bytes_of(value))
    }

    /// Lays it out as C does.
    fn append(&self, bytes: &mut Vec<u8>, spans: &mut Vec<DeviceSpan>) {
        let align = |bytes: &mut Vec<u8>| bytes.resize(bytes.len().next_multiple_of(self.alignment()), 0);
        align(bytes);
        match self {
            Self::DeviceSpan(span) => {
                spans.push(*span);
                bytes.extend(span.address.to_ne_bytes());
            }
            Self::Word(word) => bytes.extend(word.to_ne_bytes()),
            Self::Long(long) => bytes.extend(long.to_ne_bytes()),
            Self::Struct(plain) => bytes.extend(*plain),
            Self::Fields(fields) => {
                fields.iter().for_each(|field| field.append(bytes, spans));
                align(bytes);
            }
        }
    }

    fn alignment(&self) -> usize {
        match self {
            Self::DeviceSpan(_) | Self::Long(_) => 8,
            Self::Word(_) | Self::Struct(_) => 4,
            Self::Fields(fields) => fields.iter().map(Self::alignment).max().unwrap_or(1),
        }
    }
}

macro_rules! arg_from {
    ($($type:ty => |$value:ident| $arg:expr;)*) => {$(
        impl From<$type> for Arg<'_> {
            fn from($value: $type) -> Self {
                $arg
            }
        }
    )*};
}

arg_from! {
    DeviceSpan => |span| Self::DeviceSpan(span);
    Option<DeviceSpan> => |span| Self::DeviceSpan(span.unwrap_or(DeviceSpan::NULL));
    bool => |value| Self::Word(value.into());
    u32 => |value| Self::Word(value);
    i32 => |value| Self::Word(value.cast_unsigned());
    f32 => |value| Self::Word(value.to_bits());
    usize => |value| Self::Word(value.try_into().expect("a size that needs 64 bits is passed as a u64"));
    u64 => |value| Self::Long(value);
    f64 => |value| Self::Long(value.to_bits());
}
