// Bench measures raft-host beside other systems. README.md lists its commands.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rafthost/raft-host/host"
)

// A command declares its flags, and returns what to run once they are parsed.
type command struct {
	name, summary string
	declare       func(*flag.FlagSet) func(context.Context, *env) error
}

var commands = []command{
	{"compare", "throughput and latency beside dragonboat and hashicorp/raft", compareCommand},
	{"apart", "the same loads with each host on a machine of its own", apartCommand},
	{"scale", "throughput against the number of busy groups", scaleCommand},
	{"idle", "the cost of idle groups, and of creating and restarting them", idleCommand},
	{"names", "the cost of creating and finding a named shard, against their number", namesCommand},
	{"failover", "recovery after a host dies without warning", failoverCommand},
	{"dev", "the start and idle cost of 'raft-host dev' with many shards", devCommand},
	{"snapshot", "the move of a large shard, through corruption and a cut", snapshotCommand},
	{"store", "the key-value store beside etcd and NATS", storeCommand},
	{"ycsb", "the YCSB workloads A, B, C and E on the store and on etcd", ycsbCommand},
	{"watch", "the cost and the speed of watches, beside etcd's", watchCommand},
	{"txn", "transactions on two shards, beside single writes and etcd", txnCommand},
	{"backup", "for how long a backup of one instant holds up writes", backupCommand},
	{"redis", "redis-benchmark on three hosts beside one Redis that syncs", redisCommand},
	{"soak", "heap, disk and throughput over a long run, then overload", soakCommand},
	{"overload", "every kind of request at 1, 2 and 10 times the capacity", overloadCommand},
	{"tracing", "the cost of tracing, when off and at 1%", tracingCommand},
	{"transports", "writes on QUIC beside TCP, under packet loss and on a long link", transportsCommand},
	{"longlink", "a snapshot on QUIC beside TCP, over links with delay, loss and a bottleneck", longLinkCommand},
	{"fairness", "small writes beside another shard's large ones, over those links", fairnessCommand},
	{"compression", "what compressing a snapshot gains and costs", compressionCommand},
}

// env is what every command shares.
type env struct {
	out, log io.Writer
	// dir is removed when the command ends.
	dir        string
	transport  string
	oursOnly   bool
	profiled   bool
	memProfile string
	// tune, unless nil, changes the settings of the hosts in this process.
	tune func(*host.Config)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out, log io.Writer) (err error) {
	if slices.Equal(args, []string{childArgument}) {
		return serveChild(ctx, os.Stdin, out)
	}
	i := slices.IndexFunc(commands, func(c command) bool { return len(args) > 0 && c.name == args[0] })
	if i < 0 {
		return usage()
	}
	e := &env{out: out, log: log}
	flags := flag.NewFlagSet(args[0], flag.ContinueOnError)
	flags.SetOutput(log)
	parent := flags.String("dir", ".", "make the data directory in `DIR`, which must be on a real disk")
	cpuProfile := flags.String("cpuprofile", "", "write a CPU profile to `FILE`; implies --ours")
	flags.StringVar(&e.memProfile, "memprofile", "", "write a memory profile to `FILE`; implies --ours")
	waits := flags.String("waitprofile", "", "write profiles of the waits for locks and channels to `PREFIX`.mutex and PREFIX.block; implies --ours")
	flags.StringVar(&e.transport, "transport", "quic", "raft-host's transport: quic or tcp")
	flags.BoolVar(&e.oursOnly, "ours", false, "run raft-host alone")
	body := commands[i].declare(flags)
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	e.profiled = *cpuProfile != "" || e.memProfile != "" || *waits != ""
	e.oursOnly = e.oursOnly || e.profiled

	if e.dir, err = makeDataDir(*parent); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(e.dir)) }()
	if *cpuProfile != "" {
		f, err := os.Create(*cpuProfile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	if *waits != "" {
		runtime.SetMutexProfileFraction(1)
		runtime.SetBlockProfileRate(int(10 * time.Microsecond))
		defer func() {
			err = errors.Join(err, writeProfile("mutex", *waits+".mutex"), writeProfile("block", *waits+".block"))
		}()
	}
	return body(ctx, e)
}

func writeProfile(name, path string) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(pprof.Lookup(name).WriteTo(f, 0), f.Close())
}

func usage() error {
	var b strings.Builder
	for _, c := range commands {
		fmt.Fprintf(&b, "\n  %-11s %s", c.name, c.summary)
	}
	return fmt.Errorf("give a command, and --help after it for its flags:%s", &b)
}

// profileMemory writes the memory profile, if one was asked for. Commands call it
// while their hosts are still open, and the last call wins.
func (e *env) profileMemory() error {
	if e.memProfile == "" {
		return nil
	}
	runtime.GC()
	return writeProfile("allocs", e.memProfile)
}

// progress reports on the way, apart from the results.
func (e *env) progress(format string, args ...any) { fmt.Fprintf(e.log, format+"\n", args...) }
