// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The redirect program for a veth, whose peer may carry a VLAN tag beside the frame. Asking for that
 * tag needs Linux 6.8, and ties the program to one device and to its native hook.
 */
#define ASKS_FOR_TAGS
#include "redirect.bpf.c"
