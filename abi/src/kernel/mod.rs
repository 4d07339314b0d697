//! The kernel's uapi, from `<rdma/*.h>`.

pub mod dma_heap;
pub mod efa;
pub mod ioctl;
pub mod mlx5;
pub mod netlink;
pub mod rxe;
pub mod siw;
pub mod ucma;
pub mod write;
