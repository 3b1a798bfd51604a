package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"time"
)

var errNoProfile = errors.New("this command's hosts are other programs, which it cannot profile")

func devCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	shards := positiveFlag(flags, "shards", 10000, "start `N` shards")
	window := flags.Duration("duration", 30*time.Second, "how long to watch the idle process, after half that to settle")
	// Ports in this range are below those that the system hands out.
	port := positiveFlag(flags, "port", 10000+rand.IntN(5000), "the first API `PORT`")
	binary := flags.String("binary", "", binaryUsage)
	return func(ctx context.Context, e *env) error {
		if e.profiled {
			return errNoProfile
		}
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		began := time.Now()
		p, err := spawn(ctx, filepath.Join(e.dir, "dev.log"), program, "dev", "--dir", filepath.Join(e.dir, "dev"),
			"--shards", fmt.Sprint(*shards), "--port", fmt.Sprint(*port), "--transport", e.transport)
		if err != nil {
			return err
		}
		defer p.kill()
		if err := p.awaitOutput(ctx, "ready: "); err != nil {
			return err
		}
		ready := time.Since(began)

		var readings [2]processUsage
		for i, d := range []time.Duration{*window / 2, *window} {
			if err := pause(ctx, d); err != nil {
				return err
			}
			if readings[i], err = usageOf(p.Process.Pid); err != nil {
				return err
			}
		}
		if readings[1].ended {
			return errors.New("raft-host dev ended by itself")
		}
		cores := float64(readings[1].cpu-readings[0].cpu) / float64(*window)
		card := newScorecard()
		card.within(fmt.Sprint("ready, with ", *shards, " shards on 3 hosts"), ready, 30*time.Second)
		card.check("idle share of a core", percent(cores), "< 2%", cores < 0.02)
		card.check("idle resident memory", mebibytes(readings[1].resident), "< 600 MiB", readings[1].resident < 600<<20)
		return card.print(e.out)
	}
}
