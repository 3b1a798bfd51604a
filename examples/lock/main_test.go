package main

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
)

func Example() {
	main()
	// Output:
	// alice takes the lock and prints
	// bob takes the lock and prints
	// alice prints again: turned away: a higher token has been seen
	// bob has the lock, and the printer has ["alice's page" "bob's page"]
}

func TestR16HolderThatIsCutOffIsTurnedAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		c := hosttest.New(t, hosttest.Config{Machines: machines})
		if err := c.Host("a").Create(ctx, host.Spec{ID: printerLock, Kind: lockKind.Name()}); err != nil {
			t.Fatal(err)
		}
		holders := make(chan holder, 3)
		for _, name := range c.Names() {
			c.Host(name).BalanceLeaders(false)
			go func() {
				if _, me, err := acquire(ctx, c.Host(name).Shard(printerLock), name); err == nil {
					holders <- me
				}
			}()
		}
		var resource printer
		first := <-holders
		if err := resource.print(first.Token, "first"); err != nil {
			t.Fatal(err)
		}
		c.Partition(first.Name)
		second := <-holders
		if err := resource.print(second.Token, "second"); err != nil {
			t.Fatal(err)
		}
		if err := resource.print(first.Token, "late"); !errors.Is(err, errFenced) || !slices.Equal(resource.pages, []string{"first", "second"}) {
			t.Errorf("after %v, %v got %v, and the printer has %q", second, first, err, resource.pages)
		}
		c.HealAll()
		if _, err := host.Bind(lockKind, c.Host(first.Name).Shard(printerLock)).Write(ctx, first); !errors.Is(err, errSuperseded) {
			t.Errorf("the old holder's late claim gave %v", err)
		}
	})
}
