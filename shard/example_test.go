package shard_test

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

const ErrSoldOut = shard.Rejection("sold out")

type Stock struct{ Left map[string]int }

type Order struct {
	Item  string
	Count int
}

func (s *Stock) Apply(o Order, _ shard.Stamp) (left int, err error) {
	if o.Count > s.Left[o.Item] {
		return 0, fmt.Errorf("%w: %d left", ErrSoldOut, s.Left[o.Item])
	}
	s.Left[o.Item] -= o.Count
	return s.Left[o.Item], nil
}

func (s *Stock) Query(item string) (int, error) { return s.Left[item], nil }

// This does by hand what a host and host.Bind do with a Kind.
func Example() {
	kind := shard.InMemory("stock", &Stock{Left: map[string]int{"pear": 3}})
	machine, err := kind.Open(shard.Info{ID: 1})
	if err != nil {
		panic(err)
	}
	order, err := kind.EncodeCommand(Order{"pear", 2})
	if err != nil {
		panic(err)
	}
	batch := []shard.Command{{Index: 1, Data: order}, {Index: 1, Data: order}}
	if err := machine.Apply(batch); err != nil {
		panic(err)
	}
	for _, c := range batch {
		left, err := kind.DecodeResult(c.Result)
		fmt.Println(left, err, errors.Is(err, ErrSoldOut))
	}
	// Output:
	// 1 <nil> false
	// 0 sold out: 1 left true
}
