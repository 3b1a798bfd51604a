package harness

import (
	"fmt"
	"os"
	"strings"
)

// PeakMiB returns the most memory that a running process has had resident. It is
// zero once the process has ended, and on systems other than Linux.
func (p *Process) PeakMiB() int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.process.Pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, _ = fmt.Sscan(rest, &kib)
	return kib >> 10
}
