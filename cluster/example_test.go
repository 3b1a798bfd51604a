package cluster_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// tally counts how often each word is written.
type tally map[string]int

func (t tally) Apply(commands []shard.Command) error {
	for i, c := range commands {
		t[string(c.Data)]++
		commands[i].Result = []byte(strconv.Itoa(t[string(c.Data)]))
	}
	return nil
}

func (t tally) Query([]byte) ([]byte, error) { return json.Marshal(t) }

func (t tally) Snapshot() (shard.Snapshot, error) {
	data, err := json.Marshal(t)
	return image{strings.NewReader(string(data))}, err
}

func (t tally) Restore(r io.Reader) error {
	clear(t)
	return json.NewDecoder(r).Decode(&t)
}

type image struct{ io.WriterTo }

func (image) Close() error { return nil }

func newTally(shard.Info) (shard.StateMachine, error) { return tally{}, nil }

func Example() {
	ctx := context.Background()
	dir, _ := os.MkdirTemp("", "cluster")
	defer os.RemoveAll(dir)
	peers, _ := memory.NewNetwork().Listen("a")

	c, err := cluster.Open(cluster.Config{
		Host:   host.Config{Name: "a", Dir: dir, Transport: peers, Logger: slog.New(slog.DiscardHandler)},
		Spaces: []cluster.Space{{Kind: "words", Machine: newTally, Splits: []string{"m"}}},
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer c.Close()

	words := c.Keys("words")
	for _, word := range []string{"pear", "apple", "pear"} {
		if _, err := words.Write(ctx, word, []byte(word)); err != nil {
			log.Print(err)
		}
	}
	tallies, err := words.ReadAll(ctx, "", "", nil)
	fmt.Printf("%s %v\n", tallies, err)
	// Output: [{"apple":1} {"pear":2}] <nil>
}
