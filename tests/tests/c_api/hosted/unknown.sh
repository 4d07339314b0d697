#!/usr/bin/env bash
# unknown.sh ABI [FUNCTION]: builds in the folder `new` an rdma-core that we have never seen. It has
# that private ABI, and lists one device, new0. Its libmlx5 imports FUNCTION, and `linked` is a
# program that links libmlx5 and prints the first device's name.
set -euo pipefail
abi=$1 function=${2:-verbs_set_ops}
mkdir -p new/libibverbs new/libibverbs.d && cd new
echo 'driver mlx5' >libibverbs.d/mlx5.driver

cat >versions <<END
IBVERBS_1.1 { ibv_get_device_*; ibv_free_device_list; ibv_qp_to_qp_ex; };
IBVERBS_PRIVATE_$abi { verbs_*; ibv_cmd_*; };
END
cc -shared -fPIC -Wl,-soname,libibverbs.so.1,--version-script=versions -o libibverbs.so.1 -xc - <<END
const char *places[] = { "$PWD/libibverbs/lib%s-rdmav$abi.so", "$PWD/libibverbs.d" };
void *ibv_get_device_list(int *count) { static void *list[2] = { list }; *count = 1; return list; }
const char *ibv_get_device_name(void *device) { return "new0"; }
long ibv_get_device_guid(void *device) { return 1; }
int ibv_get_device_index(void *device) { return 0; }
void *ibv_qp_to_qp_ex(void *qp) { return 0; }
void ibv_free_device_list(void *list) {}
void ibv_cmd_novel(void) {}
void verbs_set_ops(void) {}
void verbs_register_driver_$abi(const void *ops) {}
END
cc -shared -fPIC -Wl,-soname,libmlx5.so.1,-z,now -o libmlx5.so.1 -xc - -L. -l:libibverbs.so.1 <<END
void verbs_register_driver_$abi(const void *), $function(void);
void mlx5dv_unused(void) { $function(); }
static __attribute__((constructor)) void start(void) { verbs_register_driver_$abi("ops"); }
END
ln -s ../libmlx5.so.1 "libibverbs/libmlx5-rdmav$abi.so"
cc -o linked -xc - -L. -Wl,--no-as-needed -l:libmlx5.so.1 -l:libibverbs.so.1 <<END
#include <infiniband/verbs.h>
#include <stdio.h>
int main(void) { int count; puts(ibv_get_device_name(*ibv_get_device_list(&count))); }
END
