//! What the environment says about the launcher, and so about the library that can talk to it.

use std::env;
use std::ffi::OsString;

use crate::Error;

const LIBRARY_VARIABLE: &str = "PLIMSOLL_MPI_LIBRARY";

const MPICH: Family =
    Family { name: "MPICH", package: "mpich", libraries: &["libmpich.so.12", "libmpi.so.12", "libmpi.12.dylib"] };
const OPEN_MPI: Family =
    Family { name: "Open MPI", package: "openmpi-bin", libraries: &["libmpi.so.40", "libmpi.40.dylib"] };

/// A variable that marks a launcher, the one in which it counts its processes, and the family that it belongs to.
const LAUNCHERS: [(&str, &str, &Family); 4] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &OPEN_MPI),
    ("PMI_RANK", "PMI_SIZE", &MPICH),
    ("PMI_ID", "PMI_SIZE", &MPICH),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS", &OPEN_MPI),
];

pub(super) struct Launcher {
    family: &'static Family,
    processes: Option<usize>,
}

struct Family {
    name: &'static str,
    package: &'static str,
    libraries: &'static [&'static str],
}

impl Launcher {
    pub fn detect() -> Result<Launcher, Error> {
        let found = LAUNCHERS.iter().find(|(mark, ..)| env::var_os(mark).is_some());
        let &(_, count, family) = found.ok_or_else(|| {
            Error::Launch(
                "no MPI launcher started this process; put `mpiexec -n N` or `srun --mpi=pmi2` before the command, \
                 or leave out --distributed-executor-backend mpi"
                    .into(),
            )
        })?;
        Ok(Launcher { family, processes: env::var(count).ok().and_then(|count| count.parse().ok()) })
    }

    /// The names to try, in order.
    pub fn libraries(&self) -> Vec<OsString> {
        match env::var_os(LIBRARY_VARIABLE).filter(|library| !library.is_empty()) {
            Some(library) => vec![library],
            None => self.family.libraries.iter().map(OsString::from).collect(),
        }
    }

    pub fn missing_library(&self, cause: &str) -> Error {
        let Family { name, package, .. } = self.family;
        Error::Launch(format!(
            "cannot load the library of {name}: {cause}; install it (on Debian and Ubuntu, `apt install {package}`), \
             or set {LIBRARY_VARIABLE} to its path"
        ))
    }

    /// Under a foreign launcher, a library makes each process a group of its own, without complaint.
    pub fn verify(&self, ranks: usize) -> Result<(), Error> {
        match self.processes {
            Some(processes) if processes != ranks => Err(Error::Launch(format!(
                "the launcher started {processes} processes, but the MPI library sees {ranks}, so they do not belong \
                 together; set {LIBRARY_VARIABLE} to the library that came with the launcher, which looks like {}'s",
                self.family.name
            ))),
            _ => Ok(()),
        }
    }
}
