//go:build unix

package telemetry

import (
	"syscall"
	"time"
)

// processTime returns the processor time that the process has used, or a negative one.
func processTime() time.Duration {
	var usage syscall.Rusage
	if syscall.Getrusage(syscall.RUSAGE_SELF, &usage) != nil {
		return -1
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
