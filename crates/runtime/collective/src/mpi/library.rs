//! The few MPI functions that move bytes, loaded at run time so that one binary serves with either ABI, or with none.
//! They are declared by hand because the MPI crates link to one implementation when they are built.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};

const THREAD_SERIALIZED: c_int = 2;
/// Above both ABIs' limits on host names and error strings.
const TEXT_BYTES: usize = 1024;

/// MPI allows one call at a time, and `abort` may come from any thread.
static TURN: Mutex<()> = Mutex::new(());

/// An `int` in MPICH and a pointer in Open MPI. On the 64-bit little-endian targets that we run on, both travel in one
/// register (no handle comes after the sixth argument), and an `int` stored in a zeroed word reads as the same number.
type MpiHandle = usize;
/// Larger than either ABI's `MPI_Status`, which is never read.
type MpiStatus = [u64; 8];
type Transfer = unsafe extern "C" fn(*mut u8, c_int, MpiHandle, c_int, c_int, MpiHandle, *mut MpiHandle) -> c_int;
type MpiQuery = unsafe extern "C" fn(MpiHandle, *mut c_int) -> c_int;

/// Only `start` and `finalize` block. Errors are the library's own words.
#[derive(Clone, Copy)]
pub(super) struct Library {
    world: MpiHandle,
    byte: MpiHandle,
    errors_return: MpiHandle,
    init_thread: unsafe extern "C" fn(*mut c_void, *mut c_void, c_int, *mut c_int) -> c_int,
    set_errhandler: unsafe extern "C" fn(MpiHandle, MpiHandle) -> c_int,
    comm_rank: MpiQuery,
    comm_size: MpiQuery,
    processor_name: unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int,
    error_string: unsafe extern "C" fn(c_int, *mut u8, *mut c_int) -> c_int,
    isend: Transfer,
    irecv: Transfer,
    test: unsafe extern "C" fn(*mut MpiHandle, *mut c_int, *mut MpiStatus) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    abort: unsafe extern "C" fn(MpiHandle, c_int) -> c_int,
}

/// A transfer under way, or by default none.
#[derive(Default)]
pub(super) struct MpiRequest(Option<MpiHandle>);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Send,
    Receive,
}

pub(super) struct World {
    pub rank: usize,
    pub ranks: usize,
    pub host: String,
}

impl Library {
    pub fn load(name: &OsStr) -> Result<Library, String> {
        // SAFETY: this runs the initialisers of the MPI library that the user installed. Open MPI's plug-ins need
        // its symbols to be global.
        let opened = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) };
        let library = opened.map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))?;
        // Never unloaded: the pointers into it are kept, and it starts threads of its own.
        let library = mem::ManuallyDrop::new(library);
        // SAFETY: each field's type is the signature that the standard gives the function of that name.
        let bound = unsafe { Library::bind(&library) };
        bound.ok_or_else(|| format!("{} has the ABI of neither MPICH nor Open MPI", name.display()))
    }

    /// Call it once in a process, before anything else.
    pub fn start(&self) -> Result<World, String> {
        let (mut level, mut rank, mut ranks, mut host) = (0, 0, 0, [0; TEXT_BYTES]);
        // SAFETY: MPI allows null for the program's arguments, and the other pointers are to locals that are large enough.
        unsafe {
            self.call(|| (self.init_thread)(ptr::null_mut(), ptr::null_mut(), THREAD_SERIALIZED, &mut level))?;
            self.call(|| (self.set_errhandler)(self.world, self.errors_return))?;
            self.call(|| (self.comm_rank)(self.world, &mut rank))?;
            self.call(|| (self.comm_size)(self.world, &mut ranks))?;
            self.call(|| (self.processor_name)(host.as_mut_ptr(), &mut 0))?;
        }
        if level < THREAD_SERIALIZED {
            return Err("the library was built without MPI_THREAD_SERIALIZED".into());
        }
        Ok(World { rank: rank as usize, ranks: ranks as usize, host: text(&host) })
    }

    /// # Safety
    /// Until the request is done, `bytes` must stay allocated and unwritten and, for a receive, unread.
    pub unsafe fn post(
        &self,
        direction: Direction,
        bytes: *mut [u8],
        peer: usize,
        tag: c_int,
    ) -> Result<MpiRequest, String> {
        let transfer = match direction {
            Direction::Send => self.isend,
            Direction::Receive => self.irecv,
        };
        let (count, peer, mut handle) = (bytes.len() as c_int, peer as c_int, 0);
        // SAFETY: the caller answers for the buffer, and the handles are this library's.
        self.call(|| unsafe { transfer(bytes.cast(), count, self.byte, peer, tag, self.world, &mut handle) })?;
        Ok(MpiRequest(Some(handle)))
    }

    /// Also lets the library advance all other requests.
    pub fn is_done(&self, request: &mut MpiRequest) -> Result<bool, String> {
        let Some(mut handle) = request.0 else { return Ok(true) };
        let mut done = 0;
        // SAFETY: the handle came from `post`, and is not used again once MPI has freed it.
        let tested = self.call(|| unsafe { (self.test)(&mut handle, &mut done, &mut MpiStatus::default()) });
        // A failed request keeps the null handle that MPI leaves, which is valid to test.
        request.0 = (done == 0 || tested.is_err()).then_some(handle);
        tested.map(|()| done != 0)
    }

    pub fn finalize(&self) {
        let _turn = take_turn();
        // SAFETY: it takes no arguments, and MPI itself reports a call out of order.
        unsafe { (self.finalize)() };
    }

    pub fn abort(&self, code: c_int) {
        let _turn = take_turn();
        // SAFETY: the handle is this library's.
        unsafe { (self.abort)(self.world, code) };
    }

    unsafe fn bind(library: &unix::Library) -> Option<Library> {
        // SAFETY: a symbol of data is read as its address, and the caller answers for the functions' types.
        unsafe {
            let address = |name| symbol::<*mut c_void>(library, name).map(|address| address as MpiHandle);
            let [world, byte, errors_return] = match address("ompi_mpi_comm_world") {
                Some(world) => [world, address("ompi_mpi_byte")?, address("ompi_mpi_errors_return")?],
                // MPICH's ABI, which Intel MPI and MVAPICH share, has this symbol and fixed handles.
                None => address("MPIR_Dup_fn").and(Some([0x4400_0000, 0x4c00_010d, 0x5400_0001]))?,
            };
            Some(Library {
                world,
                byte,
                errors_return,
                init_thread: symbol(library, "MPI_Init_thread")?,
                set_errhandler: symbol(library, "MPI_Comm_set_errhandler")?,
                comm_rank: symbol(library, "MPI_Comm_rank")?,
                comm_size: symbol(library, "MPI_Comm_size")?,
                processor_name: symbol(library, "MPI_Get_processor_name")?,
                error_string: symbol(library, "MPI_Error_string")?,
                isend: symbol(library, "MPI_Isend")?,
                irecv: symbol(library, "MPI_Irecv")?,
                test: symbol(library, "MPI_Test")?,
                finalize: symbol(library, "MPI_Finalize")?,
                abort: symbol(library, "MPI_Abort")?,
            })
        }
    }

    fn call(&self, function: impl FnOnce() -> c_int) -> Result<(), String> {
        let _turn = take_turn();
        let code = function();
        if code == 0 {
            return Ok(());
        }
        let mut message = [0; TEXT_BYTES];
        // SAFETY: the buffer is longer than any error string.
        unsafe { (self.error_string)(code, message.as_mut_ptr(), &mut 0) };
        Err(text(&message))
    }
}

/// Ends the process without running exit handlers, in which a broken MPI can hang.
pub(super) fn exit_now(code: c_int) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

unsafe fn symbol<T: Copy>(library: &unix::Library, name: &str) -> Option<T> {
    // SAFETY: the caller answers for `T`.
    unsafe { library.get::<T>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

fn take_turn() -> MutexGuard<'static, ()> {
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().replace('\n', " ")
}
