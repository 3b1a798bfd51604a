//go:build !unix

package telemetry

import "time"

func processTime() time.Duration { return -1 }
