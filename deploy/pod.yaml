# `xudp serve` on the pod's own interface, as a user other than root.
#
# Kubernetes only puts added capabilities in such a user's bounding set. The program gets them from
# its file, so build the image with:
#   RUN setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep /usr/local/bin/xudp
#
# A seccomp profile must allow bpf(). Podman 4.3's does so only with SYS_ADMIN.
apiVersion: v1
kind: Pod
metadata:
  name: xudp-echo
spec:
  containers:
    - name: echo
      image: xudp-echo
      # A program with file capabilities ignores XUDP_INTERFACE.
      command: [/usr/local/bin/xudp, serve, "0.0.0.0:9000", --interface, eth0]
      env:
        - { name: XUDP_MODE, value: required }
      ports:
        - { containerPort: 9000, protocol: UDP }
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        readOnlyRootFilesystem: true
        # `false` would make the kernel ignore the file's capabilities.
        allowPrivilegeEscalation: true
        capabilities:
          drop: [ALL]
          # A pod cannot raise its limit on locked memory; IPC_LOCK lifts it.
          add: [NET_RAW, NET_ADMIN, BPF, IPC_LOCK]
