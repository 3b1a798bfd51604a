package transporttest_test

import (
	"cmp"
	"crypto/rand"
	"testing"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/memory"
	"github.com/rafthost/raft-host/transport/transporttest"
)

// checkMemory is the whole of a transport's conformance test.
func checkMemory(t *testing.T) {
	network := memory.NewNetwork()
	transporttest.Run(t, func(addr string) (transport.Transport, error) {
		return network.Listen(cmp.Or(addr, rand.Text()))
	})
}

func Example() {
	// In your package, name the function TestConformance and go test finds it.
	_ = checkMemory
}
