/* RDMA netlink. The library holds a NETLINK_USERSOCK socket, which a second one of ours answers. */
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>

#include "pretend/kernel.h"

struct message {
	struct nlmsghdr header;
	char body[256];
};

static void put(struct message *message, int type, const void *value, size_t size)
{
	struct nlattr *attribute = (void *)((char *)message + message->header.nlmsg_len);

	*attribute = (struct nlattr){ .nla_len = NLA_HDRLEN + size, .nla_type = type };
	memcpy(attribute + 1, value, size);
	message->header.nlmsg_len += NLA_ALIGN(attribute->nla_len);
}
#define PUT(message, name, type, value) \
	put(message, RDMA_NLDEV_ATTR_##name, &(type){ value }, sizeof(type))

static void describe_device(struct message *message)
{
	put(message, RDMA_NLDEV_ATTR_DEV_NAME, kernel_device.name, strlen(kernel_device.name) + 1);
	PUT(message, DEV_INDEX, uint32_t, kernel_device.index);
	PUT(message, PORT_INDEX, uint32_t, kernel_device.ports);
	PUT(message, NODE_GUID, uint64_t, 0x0123456789abcdef);
	PUT(message, DEV_NODE_TYPE, uint8_t, kernel_device.node_type);
}

static void describe_file(struct message *message)
{
	put(message, RDMA_NLDEV_ATTR_CHARDEV_NAME, "uverbs0", sizeof("uverbs0"));
	PUT(message, CHARDEV, uint64_t, makedev(1, 3));
	PUT(message, CHARDEV_ABI, uint64_t, kernel_device.abi);
	PUT(message, UVERBS_DRIVER_ID, uint32_t, kernel_device.driver_id);
}

static void deliver(int to, const struct message *message)
{
	struct sockaddr_nl address = { .nl_family = AF_NETLINK };
	socklen_t size = sizeof(address);
	int from = socket(AF_NETLINK, SOCK_RAW, NETLINK_USERSOCK);

	/* This gives it an address, or fails because it has one. */
	(void)!bind(to, (void *)&address, size);
	REQUIRE(!getsockname(to, (void *)&address, &size) && !connect(from, (void *)&address, size));
	REQUIRE(send(from, message, message->header.nlmsg_len, 0) > 0 && !close(from));
}

long answer_netlink(int socket, const void *bytes)
{
	const struct nlmsghdr *question = bytes;
	struct message answer = { .header = *question };

	answer.header.nlmsg_len = NLMSG_HDRLEN;
	answer.header.nlmsg_flags = 0;
	switch (RDMA_NL_GET_OP(question->nlmsg_type)) {
	case RDMA_NLDEV_CMD_GET:
		answer.header.nlmsg_flags = NLM_F_MULTI;
		describe_device(&answer);
		if (kernel_device.present)
			deliver(socket, &answer);
		answer = (struct message){ .header = answer.header };
		answer.header.nlmsg_type = NLMSG_DONE;
		answer.header.nlmsg_len = NLMSG_LENGTH(sizeof(int));
		break;
	case RDMA_NLDEV_CMD_GET_CHARDEV:
		describe_file(&answer);
		break;
	default:
		return -EOPNOTSUPP;
	}
	deliver(socket, &answer);
	return question->nlmsg_len;
}
