//! Views of memory that cudarc owns.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ptr;
use std::rc::Rc;
use std::sync::{Arc, RwLock};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::wrap;
use crate::buffer::{Buffer, Tenure};
use crate::capture::thread_is_capturing;
use crate::error::{ensure, error, in_op};
use crate::tensor::Layout;
use crate::{Element, Error, Result, Stream, TensorMut, TensorRef};

const OP: &str = "Stream::borrow_cudarc";

/// Makes tensors of cudarc's slices, inside [`Stream::borrow_cudarc`].
pub struct CudarcScope<'a> {
    stream: &'a Stream,
    cudarc: &'a CudaStream,
    /// Views point into the loans, so each has an address of its own.
    loans: RefCell<Vec<Rc<Loan<'a>>>>,
    /// If `'a` could shrink, a slice could be dropped before the scope ends.
    _invariant: PhantomData<&'a mut &'a ()>,
}

struct Loan<'a> {
    buffer: Arc<Buffer>,
    /// The slice's own stream, on which it will be freed, if cudarc's events do not order that.
    untracked: Option<Stream>,
    /// Records the event that later users of the slice wait for.
    _record: SyncOnDrop<'a>,
}

impl Stream {
    /// Lets `work` run ops on slices of cudarc, with no copy and no synchronization.
    ///
    /// The ops wait for cudarc's earlier work on a slice. Its later work on the slice, and its free,
    /// wait for them.
    ///
    /// ```
    /// use cudarc::driver::CudaSlice;
    /// use fp8_core::{Result, Stream};
    ///
    /// fn copy(stream: &Stream, x: &CudaSlice<f32>, y: &mut CudaSlice<f32>) -> Result<()> {
    ///     stream.borrow_cudarc(|slices| {
    ///         let (x, y) = (slices.view(x, [2, 3])?, slices.view_mut(y, [2, 3])?);
    ///         x.copy_into(stream, y)
    ///     })
    /// }
    /// ```
    ///
    /// A slice stays borrowed until `work` returns, so it cannot be dropped sooner:
    ///
    /// ```compile_fail,E0597
    /// fn drop_early(stream: &fp8_core::Stream, x: cudarc::driver::CudaSlice<f32>) {
    ///     let _ = stream.borrow_cudarc(|slices| {
    ///         let dropped_here = x;
    ///         slices.view(&dropped_here, [4]).map(drop)
    ///     });
    /// }
    /// ```
    ///
    /// Nor can a view outlive `work`:
    ///
    /// ```compile_fail
    /// fn escape(stream: &fp8_core::Stream, x: &cudarc::driver::CudaSlice<f32>) {
    ///     let _view = stream.borrow_cudarc(|slices| slices.view(x, [4]));
    /// }
    /// ```
    ///
    /// A graph that is captured inside `work` can use the views, and fails to launch once `work` has
    /// returned. For a graph that lasts, use [`Tensor::from_cudarc`](crate::Tensor::from_cudarc).
    ///
    /// # Errors
    ///
    /// If this stream does not come from cudarc, or `work` fails.
    pub fn borrow_cudarc<'a, T, E: From<Error>>(
        &'a self,
        work: impl FnOnce(&CudarcScope<'a>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut scope = CudarcScope {
            stream: self,
            cudarc: self.require_cudarc(OP)?,
            loans: RefCell::default(),
            _invariant: PhantomData,
        };
        let result = work(&scope)?;
        scope.end_loans()?;
        Ok(result)
    }
}

impl<'a> CudarcScope<'a> {
    /// Views the start of a `CudaSlice` or a `CudaView` as packed rows.
    ///
    /// To view bytes as FP8 codes, use [`reinterpret`](TensorRef::reinterpret).
    ///
    /// # Errors
    ///
    /// If `slice` is on another device or is too short for `shape`, or during a capture. An op that
    /// needs more alignment than the slice has, as a GEMM needs 16 bytes, says so itself.
    pub fn view<T: Element>(
        &self,
        slice: &'a impl DevicePtr<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorRef<'_>> {
        let (layout, untracked) = self.prepare(slice, shape.as_ref())?;
        self.lend(slice.device_ptr(self.cudarc), layout, untracked)
    }

    /// [`view`](Self::view), for writing. Nothing else can then use the slice until the scope ends:
    ///
    /// ```compile_fail,E0502
    /// fn alias(stream: &fp8_core::Stream, x: &mut cudarc::driver::CudaSlice<f32>) {
    ///     let _ = stream.borrow_cudarc(|slices| {
    ///         slices.view_mut(&mut *x, [4])?;
    ///         slices.view(&*x, [4]).map(drop)
    ///     });
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`view`](Self::view).
    pub fn view_mut<T: Element>(
        &self,
        slice: &'a mut impl DevicePtrMut<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorMut<'_>> {
        let (layout, untracked) = self.prepare(slice, shape.as_ref())?;
        (self.lend(slice.device_ptr_mut(self.cudarc), layout, untracked)).map(TensorMut)
    }

    /// Checks a slice, and waits for its stream unless cudarc's events will.
    fn prepare<T: Element>(
        &self,
        slice: &impl DeviceSlice<T>,
        shape: &[usize],
    ) -> Result<(Layout, Option<Stream>)> {
        let device = self.stream.device();
        let own = wrap(OP, "slice", device, slice.stream())?;
        let layout = Layout::packed(OP, T::DTYPE, shape)?;
        let (shape, needed, len) = (layout.shape, layout.len(), slice.len());
        ensure!(
            len >= needed,
            OP, "slice" => "must have at least {needed} elements for {shape}, but it has {len}"
        );
        if thread_is_capturing(device) {
            return Err(error!(
                Unsupported,
                OP => "not allowed during capture, since the graph would outlive the borrow; give \
                 the slice to `Tensor::from_cudarc` first"
            ));
        }
        self.stream.refuse_if_cudarc_captures(OP)?;
        let is_tracked = [self.cudarc, slice.stream()]
            .iter()
            .all(|stream| stream.context().is_managing_stream_synchronization());
        if is_tracked || own.raw() == self.stream.raw() {
            return Ok((layout, None));
        }
        self.stream.wait_for(&own).map_err(in_op(OP))?;
        Ok((layout, Some(own)))
    }

    fn lend(
        &self,
        (address, _record): (u64, SyncOnDrop<'a>),
        layout: Layout,
        untracked: Option<Stream>,
    ) -> Result<TensorRef<'_>> {
        let (device, dtype) = (self.stream.device(), layout.dtype);
        let data = ptr::without_provenance(address as usize);
        // SAFETY: the slice holds these rows, and the view cannot outlive its loan.
        let view =
            unsafe { TensorRef::from_raw_parts(device, data, dtype, layout.shape, layout.stride) };
        let view = view.map_err(in_op(OP))?;
        let tenure = Tenure::Borrowed(RwLock::new(true));
        // SAFETY: the slice is borrowed until its loan ends, after which its free waits for every
        // stream that used the view.
        let buffer = Arc::new(unsafe { Buffer::adopt(view.data, self.stream, tenure) });
        let loan = Rc::new(Loan {
            buffer,
            untracked,
            _record,
        });
        // SAFETY: the loan stays in `loans` until `end_loans`, which borrows the scope mutably.
        let owner = Some(unsafe { &(*Rc::as_ptr(&loan)).buffer });
        self.loans.borrow_mut().push(loan);
        Ok(TensorRef { owner, ..view })
    }

    /// Makes the later users of each slice wait for the ops that were queued on it.
    fn end_loans(&mut self) -> Result<()> {
        let end = |loan: Rc<Loan>| {
            loan.buffer.end_loan();
            self.stream.wait_for_users(OP, &loan.buffer)?;
            (loan.untracked.as_ref()).map_or(Ok(()), |own| own.wait_for(self.stream))
        };
        // Every loan must end, even after one has failed.
        let results = Vec::from_iter(self.loans.get_mut().drain(..).map(end));
        results.into_iter().collect()
    }
}

impl Drop for CudarcScope<'_> {
    fn drop(&mut self) {
        // There are loans left only if the closure has failed or panicked, which is reported instead.
        let _ = self.end_loans();
    }
}
