//! Matrix products by cuBLASLt. Its matrices are column-major, so it is asked for `outᵀ = weight · xᵀ`.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::api::*;
use super::context::{CudaContext, Owned};
use crate::{DeviceSpan, Error, Matmul, Number, Result};

/// Each length of a step has its own, so they are forgotten now and then.
const MOST_PLANS: usize = 4096;
/// No algorithm asks for more.
const MOST_ALIGNMENT: u64 = 256;

pub(super) struct Products {
    blas: &'static Blas,
    context: Arc<CudaContext>,
    library: Owned,
    plans: HashMap<MatmulShape, Heuristic>,
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct MatmulShape {
    shape: [usize; 3],
    number: Number,
    /// Of A, B, C and D.
    alignments: [u32; 4],
    bias_alignment: Option<u32>,
    workspace_bytes: usize,
}

struct Description {
    operation: Owned,
    /// Of A, of B, and of C and D.
    layouts: [Owned; 3],
}

impl Products {
    pub fn new(blas: &'static Blas, context: &Arc<CudaContext>) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        let library = unsafe { context.own(blas.cublasLtDestroy, |handle| call!(blas, cublasLtCreate(handle)))? };
        Ok(Self { blas, context: context.clone(), library, plans: HashMap::new() })
    }

    /// If not, the driver may have to load a kernel for it.
    pub fn has_run(&self, matmul: &Matmul) -> bool {
        self.plans.contains_key(&MatmulShape::of(matmul))
    }

    pub fn run(&mut self, matmul: &Matmul) -> Result<()> {
        let (problem, description) = (MatmulShape::of(matmul), self.describe(matmul)?);
        if !self.plans.contains_key(&problem) {
            if self.plans.len() == MOST_PLANS {
                self.plans.clear();
            }
            self.plans.insert(problem, self.plan(problem, &description)?);
        }
        let [a, b, c, d] = operands(matmul).map(DeviceSpan::address);
        let [a_layout, b_layout, out_layout] = description.layouts.each_ref().map(|layout| layout.handle);
        let (alpha, beta) = (1f32, f32::from(matmul.added.is_some()));
        // SAFETY: the guard has checked the spans against the shape, and the plan is for their alignments. The two
        // factors and the descriptions are read before the call returns, in a capture too.
        unsafe {
            call!(
                self.blas,
                cublasLtMatmul(
                    self.library.handle,
                    description.operation.handle,
                    untyped(&alpha),
                    a,
                    a_layout,
                    b,
                    b_layout,
                    untyped(&beta),
                    c,
                    out_layout,
                    d,
                    out_layout,
                    &self.plans[&problem].algorithm,
                    matmul.workspace.address,
                    matmul.workspace.bytes,
                    self.context.stream,
                )
            )
        }
    }

    fn describe(&self, &Matmul { rows, inputs, outputs, bias, number, .. }: &Matmul) -> Result<Description> {
        let (blas, context) = (self.blas, &self.context);
        // SAFETY: each thing is made and ended by a pair of calls, and each attribute has its documented size.
        unsafe {
            let create = |handle: &mut _| call!(blas, cublasLtMatmulDescCreate(handle, CUBLAS_COMPUTE_32F, CUDA_R_32F));
            let operation = context.own(blas.cublasLtMatmulDescDestroy, create)?;
            let set = |which, value, bytes| {
                call!(blas, cublasLtMatmulDescSetAttribute(operation.handle, which, value, bytes))
            };
            set(CUBLASLT_MATMUL_DESC_TRANSA, untyped(&CUBLAS_OP_T), 4)?;
            if let Some(bias) = bias {
                set(CUBLASLT_MATMUL_DESC_EPILOGUE, untyped(&CUBLASLT_EPILOGUE_BIAS), 4)?;
                set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, untyped(&bias.address), 8)?;
            }
            let layout = |kind: c_int, height: usize, width: usize| {
                context.own(blas.cublasLtMatrixLayoutDestroy, |handle| {
                    call!(blas, cublasLtMatrixLayoutCreate(handle, kind, height as u64, width as u64, height as i64))
                })
            };
            let out = layout(if number == Number::F32 { CUDA_R_32F } else { CUDA_R_16BF }, outputs, rows)?;
            let layouts = [layout(CUDA_R_16BF, inputs, outputs)?, layout(CUDA_R_16BF, inputs, rows)?, out];
            Ok(Description { operation, layouts })
        }
    }

    fn plan(&self, problem: MatmulShape, description: &Description) -> Result<Heuristic> {
        let (blas, mut best, mut count) = (self.blas, Heuristic::default(), 0);
        let (library, operation) = (self.library.handle, description.operation.handle);
        let [a, b, out] = description.layouts.each_ref().map(|layout| layout.handle);
        // SAFETY: as in `describe`, and there is room for the one result that is asked for.
        unsafe {
            let create = |handle: &mut _| call!(blas, cublasLtMatmulPreferenceCreate(handle));
            let owned = self.context.own(blas.cublasLtMatmulPreferenceDestroy, create)?;
            let wishes = owned.handle;
            let set =
                |which, value, bytes| call!(blas, cublasLtMatmulPreferenceSetAttribute(wishes, which, value, bytes));
            set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, untyped(&(problem.workspace_bytes as u64)), 8)?;
            // The other ways to split a sum round its parts to BF16.
            set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, untyped(&CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE), 4)?;
            set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, untyped(&problem.alignments[0]), 4)?;
            set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, untyped(&problem.alignments[1]), 4)?;
            set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, untyped(&problem.alignments[2]), 4)?;
            set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, untyped(&problem.alignments[3]), 4)?;
            let found = call!(
                blas,
                cublasLtMatmulAlgoGetHeuristic(library, operation, a, b, out, out, wishes, 1, &mut best, &mut count)
            );
            if found.is_err() || count == 0 {
                let cause = found.err().map_or("it has no algorithm".into(), |error| error.to_string());
                return Err(Error::Failed { call: "cuBLASLt", cause: format!("{cause}, for {problem:?}") });
            }
        }
        Ok(best)
    }
}

impl MatmulShape {
    fn of(matmul: &Matmul) -> Self {
        let alignment = |span: DeviceSpan| 1 << (span.address | MOST_ALIGNMENT).trailing_zeros();
        Self {
            shape: [matmul.rows, matmul.inputs, matmul.outputs],
            number: matmul.number,
            alignments: operands(matmul).map(alignment),
            bias_alignment: matmul.bias.map(alignment),
            workspace_bytes: matmul.workspace.bytes,
        }
    }
}

/// A, B, C and D. With nothing to add, C is not read.
fn operands(matmul: &Matmul) -> [DeviceSpan; 4] {
    [matmul.weight, matmul.x, matmul.added.unwrap_or(matmul.out), matmul.out]
}

fn untyped<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}
