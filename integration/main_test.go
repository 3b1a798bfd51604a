// Package integration tests the product as users run it: real processes, real
// sockets and real disk.
package integration

import (
	"os"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }
