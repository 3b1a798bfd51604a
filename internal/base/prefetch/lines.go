//go:build amd64 || arm64

package prefetch

// lines prefetches every cache line that holds one of so many bytes from an address on.
func lines(address, bytes uintptr)
