// SPDX-License-Identifier: GPL-2.0 OR MIT OR Apache-2.0
//
// Stamps the points that the datagrams of two watched sockets pass in the kernel.
// Keep the layouts and `enum point` in step with trace.rs.

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// The few kernel fields that are read. Their offsets are relocated at load time.
#define KERNEL_STRUCT __attribute__((preserve_access_index))
typedef struct { __s64 counter; } KERNEL_STRUCT atomic64_t;
struct sock_common { atomic64_t skc_cookie; } KERNEL_STRUCT;
struct sock { struct sock_common __sk_common; } KERNEL_STRUCT;
struct sk_buff { struct sock *sk; } KERNEL_STRUCT;
struct task_struct { int pid; } KERNEL_STRUCT;

enum point {
	SYSTEM_CALL,
	ALLOCATION_START,
	ALLOCATION_END,
	COPY_START,
	COPY_END,
	LOCAL_OUT,
	NETFILTER_START,
	NETFILTER_END,
	QDISC,
	DRIVER_START,
	DRIVER_END,
	RECEIVE_STACK,
	DATA_READY,
	RUNNABLE,
	RUNNING,
	DEQUEUED,
	POINTS
};

#define SOCKETS 2
#define NOT_WATCHED SOCKETS
#define CAPACITY 8191

struct watch {
	__u64 cookie[SOCKETS];
	__u64 send_call[2];
	// Learned from the first receive, because user space may see other ids in its PID namespace.
	__u32 thread[SOCKETS];
};

// With one datagram in flight, a socket passes a point on one CPU at a time. So a lane needs no
// lock, and CPUs do not share its cache lines.
struct lane {
	__u64 count;
	__u64 nanos[CAPACITY];
};

struct cpu_state {
	__u64 entered_stack;
	// Only compared: once the driver has it, the buffer may be gone.
	__u64 skb_in_driver;
	__u64 socket_in_driver;
};

#define ARRAY(name, kind, value_type, entries) \
	struct {                               \
		__uint(type, kind);            \
		__uint(max_entries, entries);  \
		__type(key, __u32);            \
		__type(value, value_type);     \
	} name SEC(".maps")

ARRAY(watch, BPF_MAP_TYPE_ARRAY, struct watch, 1);
ARRAY(lanes, BPF_MAP_TYPE_ARRAY, struct lane, SOCKETS * POINTS);
ARRAY(cpu_state, BPF_MAP_TYPE_PERCPU_ARRAY, struct cpu_state, 1);

static __always_inline void *only_entry(void *map)
{
	__u32 key = 0;

	return bpf_map_lookup_elem(map, &key);
}

static __always_inline __u32 by_sock(const struct sock *sk)
{
	const struct watch *w = only_entry(&watch);
	__u64 cookie = sk ? sk->__sk_common.skc_cookie.counter : 0;

	if (!w || !cookie)
		return NOT_WATCHED;
	return cookie == w->cookie[0] ? 0 : cookie == w->cookie[1] ? 1 : NOT_WATCHED;
}

static __always_inline __u32 by_skb(const struct sk_buff *skb)
{
	return by_sock(skb->sk);
}

static __always_inline __u32 by_thread(__u32 thread)
{
	const struct watch *w = only_entry(&watch);

	if (!w || !thread)
		return NOT_WATCHED;
	return thread == w->thread[0] ? 0 : thread == w->thread[1] ? 1 : NOT_WATCHED;
}

static __always_inline int record(__u32 socket, enum point point, __u64 nanos)
{
	__u32 key = socket * POINTS + point;
	struct lane *lane = bpf_map_lookup_elem(&lanes, &key);
	__u64 index;

	if (!lane)
		return 0;
	index = lane->count;
	lane->count = index + 1;
	barrier_var(index);
	if (index < CAPACITY)
		lane->nanos[index] = nanos;
	return 0;
}

static __always_inline int stamp(__u32 socket, enum point point)
{
	return socket == NOT_WATCHED ? 0 : record(socket, point, bpf_ktime_get_ns());
}

// A program's context is the array of its hook's arguments.
#define HOOK(section, name) SEC(section) int name(__u64 *args)
#define ARG(n) ((void *)args[n])

HOOK("tp_btf/sys_enter", system_call)
{
	const struct watch *w = only_entry(&watch);

	if (!w || (args[1] != w->send_call[0] && args[1] != w->send_call[1]))
		return 0;
	return stamp(by_thread(bpf_get_current_pid_tgid()), SYSTEM_CALL);
}

HOOK("tp_btf/net_dev_queue", qdisc)
{
	return stamp(by_skb(ARG(0)), QDISC);
}

HOOK("tp_btf/net_dev_start_xmit", driver_start)
{
	struct cpu_state *cpu = only_entry(&cpu_state);
	__u32 socket = by_skb(ARG(0));

	if (!cpu || socket == NOT_WATCHED)
		return 0;
	cpu->skb_in_driver = args[0];
	cpu->socket_in_driver = socket;
	return stamp(socket, DRIVER_START);
}

HOOK("tp_btf/net_dev_xmit", driver_end)
{
	struct cpu_state *cpu = only_entry(&cpu_state);

	if (!cpu || cpu->skb_in_driver != args[0])
		return 0;
	cpu->skb_in_driver = 0;
	return stamp(cpu->socket_in_driver, DRIVER_END);
}

// A packet has no socket yet, so its time is only noted. It counts if this CPU goes on to hand a
// datagram to a watched socket. That needs no parsing and holds for any encapsulation.
HOOK("tp_btf/netif_receive_skb", receive_stack)
{
	struct cpu_state *cpu = only_entry(&cpu_state);

	(void)args;
	if (cpu)
		cpu->entered_stack = bpf_ktime_get_ns();
	return 0;
}

static __always_inline int on_data_ready(const struct sock *sk)
{
	struct cpu_state *cpu = only_entry(&cpu_state);
	__u32 socket = by_sock(sk);

	if (!cpu || socket == NOT_WATCHED)
		return 0;
	stamp(socket, DATA_READY);
	return cpu->entered_stack ? record(socket, RECEIVE_STACK, cpu->entered_stack) : 0;
}

static __always_inline int on_dequeued(const struct sock *sk)
{
	struct watch *w = only_entry(&watch);
	__u32 socket = by_sock(sk);
	__u32 thread = bpf_get_current_pid_tgid();
	__u32 *known;

	if (!w || socket == NOT_WATCHED)
		return 0;
	known = socket ? &w->thread[1] : &w->thread[0];
	// All hooks read this cache line, so it is written only once.
	if (*known != thread)
		*known = thread;
	return stamp(socket, DEQUEUED);
}

HOOK("tp_btf/sk_data_ready", data_ready)
{
	return on_data_ready(ARG(0));
}

HOOK("tp_btf/sched_wakeup", runnable)
{
	return stamp(by_thread(((struct task_struct *)args[0])->pid), RUNNABLE);
}

HOOK("tp_btf/sched_switch", running)
{
	return stamp(by_thread(((struct task_struct *)args[2])->pid), RUNNING);
}

HOOK("tp_btf/sock_recv_length", dequeued)
{
	return (int)args[1] < 0 ? 0 : on_dequeued(ARG(0));
}

// Stand-ins for two tracepoints that came with Linux 6.3.

HOOK("fentry/sock_def_readable", old_data_ready)
{
	return on_data_ready(ARG(0));
}

HOOK("fentry/skb_consume_udp", old_dequeued)
{
	return on_dequeued(ARG(0));
}

// The finer stages.

HOOK("fentry/sock_alloc_send_pskb", alloc_start)
{
	return stamp(by_sock(ARG(0)), ALLOCATION_START);
}

HOOK("fexit/sock_alloc_send_pskb", alloc_end)
{
	return stamp(by_sock(ARG(0)), ALLOCATION_END);
}

HOOK("fentry/ip_generic_getfrag", copy_start)
{
	return stamp(by_skb(ARG(5)), COPY_START);
}

HOOK("fexit/ip_generic_getfrag", copy_end)
{
	return stamp(by_skb(ARG(5)), COPY_END);
}

// Compilers inline ip_local_out into this caller, whose first act it is.
HOOK("fentry/ip_send_skb", local_out)
{
	return stamp(by_skb(ARG(1)), LOCAL_OUT);
}

HOOK("fentry/ip6_send_skb", local_out6)
{
	return stamp(by_skb(ARG(0)), LOCAL_OUT);
}

HOOK("fentry/nf_hook_slow", netfilter_start)
{
	return stamp(by_skb(ARG(0)), NETFILTER_START);
}

HOOK("fexit/nf_hook_slow", netfilter_end)
{
	return stamp(by_skb(ARG(0)), NETFILTER_END);
}

// The kernel lets only GPL-compatible programs read its structures.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
