//go:build !unix

package oslimit

import "math"

// Files returns how many files and sockets the process may have open.
func Files() int { return math.MaxInt32 }
