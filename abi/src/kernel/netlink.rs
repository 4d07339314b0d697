//! `<rdma/rdma_netlink.h>`: device discovery.

c_const! {
    u16 {
        RDMA_NL_NLDEV = 5,
    }
    u16 {
        RDMA_NLDEV_CMD_GET = 1,
        RDMA_NLDEV_CMD_SYS_GET = 6,
        RDMA_NLDEV_CMD_GET_CHARDEV = 15,
    }
    u16 {
        RDMA_NLDEV_ATTR_DEV_INDEX = 1,
        RDMA_NLDEV_ATTR_DEV_NAME = 2,
        RDMA_NLDEV_ATTR_PORT_INDEX = 3,
        RDMA_NLDEV_ATTR_NODE_GUID = 6,
        RDMA_NLDEV_ATTR_DEV_NODE_TYPE = 14,
        RDMA_NLDEV_ATTR_DEV_PROTOCOL = 67,
        RDMA_NLDEV_ATTR_CHARDEV_TYPE = 69,
        RDMA_NLDEV_ATTR_CHARDEV_NAME = 70,
        RDMA_NLDEV_ATTR_CHARDEV_ABI = 71,
        RDMA_NLDEV_ATTR_CHARDEV = 72,
        RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID = 73,
        RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK = 93,
    }
}
