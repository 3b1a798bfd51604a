package hosttest_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

type Sum struct{ N int }

func (s *Sum) Apply(n int, _ shard.Stamp) (int, error) { s.N += n; return s.N, nil }
func (s *Sum) Query(struct{}) (int, error)             { return s.N, nil }

var (
	sum      = shard.InMemory("sum", &Sum{})
	machines = map[string]shard.Factory{"sum": sum.Open}
)

func Example() {
	t := new(exampleT) // in a test, its *testing.T
	defer t.finish()

	ctx := context.Background()
	c := hosttest.New(t, hosttest.Config{Machines: machines})
	fmt.Println(c.Host("a").Create(ctx, host.Spec{ID: 1, Kind: "sum"}))
	fmt.Println(host.Bind(sum, c.Host("a").Shard(1)).Write(ctx, 5))

	leader := c.Leader(1)
	c.Crash(leader)
	fmt.Println(host.Bind(sum, c.Restart(leader).Shard(1)).Read(ctx, struct{}{}))
	// Output:
	// <nil>
	// 5 <nil>
	// 5 <nil>
}

// exampleT stands in for the *testing.T that an example does not have.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (*exampleT) Helper()            {}
func (*exampleT) Output() io.Writer  { return io.Discard }
func (t *exampleT) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *exampleT) TempDir() string {
	dir, err := os.MkdirTemp("", "hosttest")
	if err != nil {
		panic(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (t *exampleT) finish() {
	for _, f := range slices.Backward(t.cleanups) {
		f()
	}
}
