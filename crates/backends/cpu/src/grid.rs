//! Memory that several threads write at once, each its own part.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use bytemuck::Pod;

use crate::isa::{LANES, Vector};

/// Rows of equal width. Unlike slices, two grids may overlap: that is how an operator runs in place.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a, T = f32> {
    start: *mut T,
    pub rows: usize,
    pub width: usize,
    /// From one row to the next.
    stride: usize,
    memory: PhantomData<&'a mut [T]>,
}

// SAFETY: every write goes through an unsafe method, whose caller rules out races.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T: Pod> Grid<'a, T> {
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        let rows = values.len().checked_div(width).unwrap_or(0);
        Self { start: values.as_mut_ptr(), rows, width, stride: width, memory: PhantomData }
    }

    /// Another grid over the same memory, from a byte offset.
    pub fn view<U: Pod>(self, offset: usize, rows: usize, width: usize) -> Grid<'a, U> {
        let start = self.start.cast::<u8>().wrapping_add(offset).cast::<U>();
        assert!(
            offset + rows * width * size_of::<U>() <= self.rows * self.width * size_of::<T>() && start.is_aligned()
        );
        assert!(self.stride == self.width);
        Grid { start, rows, width, stride: width, memory: PhantomData }
    }

    /// The same columns of every row.
    pub fn columns(self, first: usize, width: usize) -> Self {
        assert!(first + width <= self.width);
        Self { start: self.start.wrapping_add(first), width, ..self }
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        self.view(rows.start * self.width * size_of::<T>(), rows.len(), self.width)
    }

    /// Where a row starts.
    #[inline(always)]
    pub fn address(self, row: usize) -> *mut T {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.stride)
    }

    /// # Safety
    /// Nothing writes these values while the slice lives.
    #[inline(always)]
    pub unsafe fn part(self, row: usize, columns: Range<usize>) -> &'a [T] {
        assert!(columns.start <= columns.end && columns.end <= self.width);
        // SAFETY: the bounds are checked, and the caller rules out writes.
        unsafe { slice::from_raw_parts(self.address(row).add(columns.start), columns.len()) }
    }

    /// # Safety
    /// Nothing else reads or writes these values while the slice lives.
    #[inline(always)]
    pub unsafe fn part_mut(self, row: usize, columns: Range<usize>) -> &'a mut [T] {
        assert!(columns.start <= columns.end && columns.end <= self.width);
        // SAFETY: the bounds are checked, and the caller rules out other access.
        unsafe { slice::from_raw_parts_mut(self.address(row).add(columns.start), columns.len()) }
    }

    /// # Safety
    /// As for [`Grid::part`].
    #[inline(always)]
    pub unsafe fn row(self, row: usize) -> &'a [T] {
        // SAFETY: the caller's contract is the same.
        unsafe { self.part(row, 0..self.width) }
    }

    /// # Safety
    /// As for [`Grid::part_mut`].
    #[inline(always)]
    pub unsafe fn row_mut(self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller's contract is the same.
        unsafe { self.part_mut(row, 0..self.width) }
    }
}

impl Grid<'_> {
    /// The vector that starts at `column`, with zeros past the row's end.
    ///
    /// # Safety
    /// No other thread is writing these values.
    #[inline(always)]
    pub unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V {
        // SAFETY: the slice ends with this call, so only another thread could write under it.
        V::load(unsafe { self.part(row, column..self.width.min(column + LANES)) })
    }

    /// # Safety
    /// No other thread is reading or writing these values, and no slice of them is alive.
    #[inline(always)]
    pub unsafe fn store<V: Vector>(self, row: usize, column: usize, values: V) {
        // SAFETY: the caller's contract is the same.
        values.store(unsafe { self.part_mut(row, column..self.width.min(column + LANES)) });
    }
}

/// Cuts `count` values off the front of a thread's scratch, and keeps the rest on a cache line.
pub(crate) fn carve<'a, T: Pod>(scratch: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(carved_bytes::<T>(count));
    *scratch = rest;
    &mut bytemuck::cast_slice_mut(front)[..count]
}

pub(crate) fn carved_bytes<T>(count: usize) -> usize {
    (count * size_of::<T>()).next_multiple_of(plimsoll_planner::ALIGNMENT as usize)
}
