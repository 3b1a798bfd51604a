package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// childArgument makes this program one host of a cluster, for a measurement that
// needs a host to die alone or to have a heap of its own. It reads a childSpec and
// then orders, and answers each with a childReport.
const childArgument = "child"

type role string

const (
	counterRole    role = "counter"
	dragonboatRole role = "dragonboat"
	storeRole      role = "store"
	memberRole     role = "member"
)

type childSpec struct {
	Role   role
	Plan   plan
	Index  int
	Groups int
	// Bytes is the size of the large shard.
	Bytes int64
	// These say what a member runs.
	Row        string
	Duration   time.Duration
	Dragonboat bool
}

type order string

type childReport struct {
	HeapRise, ResidentRise int64
	BulkBytes              int64
	Corrupted, Cut         bool

	// These are a member's.
	Rate                       float64
	P50, P99                   time.Duration
	Succeeded, Failed, Applied uint64
}

type child struct {
	*process
	in      io.Closer
	orders  *json.Encoder
	reports *json.Decoder
}

// startChild does not wait. The first report says that the host is open.
func startChild(ctx context.Context, spec childSpec) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	return startChildWith(ctx, spec, []string{self})
}

// startChildWith takes a command that runs this program, perhaps on another machine.
func startChildWith(ctx context.Context, spec childSpec, command []string) (*child, error) {
	p := prepare(ctx, command[0], slices.Concat(command[1:], []string{childArgument})...)
	p.Stderr = os.Stderr
	in, inErr := p.StdinPipe()
	out, outErr := p.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if err := p.Start(); err != nil {
		return nil, err
	}
	c := &child{p, in, json.NewEncoder(in), json.NewDecoder(out)}
	if err := c.orders.Encode(spec); err != nil {
		c.kill()
		return nil, err
	}
	return c, nil
}

func (c *child) report() (r childReport, err error) {
	if err := c.reports.Decode(&r); err != nil {
		return r, fmt.Errorf("a host's process has failed: %w", err)
	}
	return r, nil
}

func (c *child) ask(o order) (childReport, error) {
	if err := c.orders.Encode(o); err != nil {
		return childReport{}, err
	}
	return c.report()
}

// serveChild runs until the parent kills it, so it closes nothing.
func serveChild(ctx context.Context, in io.Reader, out io.Writer) error {
	orders, reports := json.NewDecoder(in), json.NewEncoder(out)
	var spec childSpec
	err := orders.Decode(&spec)
	if err != nil {
		return err
	}
	var store *storeHost
	switch spec.Role {
	case counterRole:
		_, err = spec.Plan.openHost(spec.Index, new(tally), nil)
	case dragonboatRole:
		_, err = spec.Plan.openDragon(ctx, spec.Index, spec.Groups, new(tally), dragonTuning{Failover: true})
	case memberRole:
		return serveMember(ctx, spec, orders, reports)
	case storeRole:
		store, err = openStoreHost(spec, new(tally))
	}
	for report := (childReport{}); err == nil; {
		var o order
		if err = errors.Join(reports.Encode(report), orders.Decode(&o)); err == nil {
			report, err = store.obey(ctx, o)
		}
	}
	return err
}
