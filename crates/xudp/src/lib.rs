//! A drop-in `UdpSocket` that runs on AF_XDP.
