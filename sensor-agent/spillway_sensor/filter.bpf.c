/* The XDP filter of a sensor's capture interface. It drops the packets of shunted flows.
 *
 * It passes whatever it cannot be sure of: fragments, packets with IPv4 options or IPv6 extension
 * headers, and frames with two VLAN tags. It also passes each SYN, FIN and RST.
 *
 * Run `make filter` after a change. A new agent takes over the running filter's maps by their
 * names, so a change to the layout of any map must rename all of them.
 */

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#define SECTION(name) __attribute__((section(name), used))
#define NUMBER(field, value) int (*field)[value]
/* The object is built for little-endian machines. */
#define BIG16(value) __builtin_bswap16(value)

/* These have the same names in spillway/api/sensor.py. */
#define MAX_ENTRIES 250000
#define ANY_VLAN 0xffff

#define FIN_SYN_RST 0x07
#define FRAGMENT_BITS 0x3fff

/* One entry covers both directions. Its first end has the lower address, and a port of 0 is open. */
struct entry {
	__u64 hosts[2][2];
	__be16 ports[2];
	__be16 vlan;
	__u8 proto;
	__u8 version;
};

/* An entry's shape is the sum of these. */
enum { FIRST_PORT_OPEN = 1, SECOND_PORT_OPEN = 2, VLAN_OPEN = 4, SHAPES = 8 };

struct counts {
	__u64 from[2];
};

struct totals {
	__u64 passed, dropped;
};

/* Each entry's deadline, in nanoseconds of the monotonic clock. */
struct {
	NUMBER(type, BPF_MAP_TYPE_HASH);
	NUMBER(map_flags, BPF_F_NO_PREALLOC);
	NUMBER(max_entries, MAX_ENTRIES);
	struct entry *key;
	__u64 *value;
} deadlines SECTION(".maps");

/* Each entry's dropped bytes. They have a map of their own, so that a renewal loses none. */
struct {
	NUMBER(type, BPF_MAP_TYPE_HASH);
	NUMBER(map_flags, BPF_F_NO_PREALLOC);
	NUMBER(max_entries, MAX_ENTRIES);
	struct entry *key;
	struct counts *value;
} counts SECTION(".maps");

/* One bit for each shape that may have entries. A packet costs one lookup for each bit. */
struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, 1);
	__u32 *key;
	__u32 *value;
} shapes SECTION(".maps");

struct {
	NUMBER(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	NUMBER(max_entries, 1);
	__u32 *key;
	struct totals *value;
} totals SECTION(".maps");

static void *(*const lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;
static __u64 (*const now)(void) = (void *)BPF_FUNC_ktime_get_ns;
static __u64 (*const frame_length)(struct xdp_md *frame) = (void *)BPF_FUNC_xdp_get_buff_len;

/* Fills in the packet's entry with its source first. Returns 0 if the packet must pass. */
static inline __attribute__((always_inline)) int parse(void *at, void *end, struct entry *packet)
{
	struct ethhdr *ethernet = at;
	at = ethernet + 1;
	if (at > end)
		return 0;

	__be16 type = ethernet->h_proto;
	if (type == BIG16(ETH_P_8021Q) || type == BIG16(ETH_P_8021AD)) {
		__be16 *tag = at;
		at = tag + 2;
		if (at > end)
			return 0;
		/* A tag that gives only a priority names no VLAN, but its frame is not untagged. */
		packet->vlan = (tag[0] & BIG16(0xfff)) ?: ANY_VLAN;
		type = tag[1];
	}

	if (type == BIG16(ETH_P_IP)) {
		struct iphdr *ip = at;
		at = ip + 1;
		if (at > end || ip->version != 4 || ip->ihl != 5 || ip->frag_off & BIG16(FRAGMENT_BITS))
			return 0;
		packet->hosts[0][0] = ip->saddr;
		packet->hosts[1][0] = ip->daddr;
		packet->proto = ip->protocol;
		packet->version = 4;
	} else if (type == BIG16(ETH_P_IPV6)) {
		struct ipv6hdr *ip = at;
		at = ip + 1;
		if (at > end || ip->version != 6)
			return 0;
		__builtin_memcpy(packet->hosts[0], &ip->saddr, 16);
		__builtin_memcpy(packet->hosts[1], &ip->daddr, 16);
		packet->proto = ip->nexthdr;
		packet->version = 6;
	} else {
		return 0;
	}

	if (at + 8 > end)
		return 0;
	__builtin_memcpy(packet->ports, at, 4);
	if (packet->proto == IPPROTO_TCP)
		return at + 20 <= end && !(((__u8 *)at)[13] & FIN_SYN_RST);
	return packet->proto == IPPROTO_UDP;
}

/* Puts the end with the lower address first. Returns the place that the source then has. */
static inline __attribute__((always_inline)) int sort_ends(struct entry *packet)
{
	int half = packet->hosts[0][0] == packet->hosts[1][0];
	__u64 source = half ? packet->hosts[0][1] : packet->hosts[0][0];
	__u64 destination = half ? packet->hosts[1][1] : packet->hosts[1][0];
	if (__builtin_bswap64(source) <= __builtin_bswap64(destination))
		return 0;

	struct entry was = *packet;
	__builtin_memcpy(packet->hosts[0], was.hosts[1], 16);
	__builtin_memcpy(packet->hosts[1], was.hosts[0], 16);
	packet->ports[0] = was.ports[1];
	packet->ports[1] = was.ports[0];
	return 1;
}

/* The section's name tells the kernel that a jumbo frame may come in several buffers. */
SECTION("xdp.frags") int spillway(struct xdp_md *frame)
{
	__u32 only = 0;
	__u32 *in_use = lookup(&shapes, &only);
	struct totals *all = lookup(&totals, &only);
	if (!in_use || !all)
		return XDP_PASS;

	__u64 length = frame_length(frame);
	struct entry packet = {};
	if (parse((void *)(long)frame->data, (void *)(long)frame->data_end, &packet)) {
		int swapped = sort_ends(&packet);
		struct entry key = packet;

		/* The narrowest live entry gets the count. */
#pragma unroll
		for (int n = 0; n < SHAPES; n++) {
			int shape = n >> 1 | (n & 1) * VLAN_OPEN;
			if (!(*in_use & 1 << shape))
				continue;
			key.ports[0] = shape & FIRST_PORT_OPEN ? 0 : packet.ports[0];
			key.ports[1] = shape & SECOND_PORT_OPEN ? 0 : packet.ports[1];
			key.vlan = shape & VLAN_OPEN ? ANY_VLAN : packet.vlan;

			__u64 *deadline = lookup(&deadlines, &key);
			if (!deadline || *deadline <= now())
				continue;
			struct counts *count = lookup(&counts, &key);
			if (!count)
				continue;
			__sync_fetch_and_add(swapped ? &count->from[1] : &count->from[0], length);
			all->dropped += length;
			return XDP_DROP;
		}
	}
	all->passed += length;
	return XDP_PASS;
}

char licence[] SECTION("license") = "BSD-3-Clause";
