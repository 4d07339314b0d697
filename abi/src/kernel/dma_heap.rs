//! `<linux/dma-heap.h>`: allocating a dma-buf.

c_const! {
    u32 {
        DMA_HEAP_IOCTL_ALLOC = 0xc018_4800,
    }
}

wire_struct! {
    struct dma_heap_allocation_data {
        len: u64,
        fd: i32,
        fd_flags: i32,
        heap_flags: u64,
    }
}
