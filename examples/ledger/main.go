// Ledger is a bank whose accounts are sharded by name, replicated, and kept on
// disk, behind HTTP. It runs four hosts on loopback until it is interrupted.
//
//	go run ./examples/ledger [-dir DIR] [-port 7800]
//
// A transfer carries an id of the client's choice, and counts once however often
// it is sent, through whichever hosts. Ids are remembered for good.
//
// A transfer is one atomic write, although its accounts may be on different shards,
// and the total is read at one instant.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
)

const tryThese = `ready on %[1]s (the other hosts: %[2]v). Try:
  curl %[1]s/transfers -d '{"id":"1","to":"alice","amount":100}'
  curl %[1]s/transfers -d '{"id":"2","from":"alice","to":"zoe","amount":30}'
  curl %[1]s/accounts/alice/move -d '["b","c","d"]'
  curl %[1]s/transfers -d '{"id":"2","from":"alice","to":"zoe","amount":30}'
  curl %[1]s/accounts/alice
  curl %[1]s/total
`

func main() {
	dir := flag.String("dir", "", "keep the data in this `directory` (default: a temporary one)")
	port := flag.Int("port", 7800, "host i has this `port` plus i, on TCP for HTTP and on UDP for its peers (0: free ports)")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *dir, *port, os.Stdout)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, dir string, port int, out io.Writer) (err error) {
	if dir == "" {
		if dir, err = os.MkdirTemp("", "ledger-"); err != nil {
			return err
		}
		defer os.RemoveAll(dir)
	}
	key, err := identity.FromKey(identity.GenerateKey())
	if err != nil {
		return err
	}
	addr := func(i int) string {
		if port == 0 {
			return "127.0.0.1:0"
		}
		return fmt.Sprint("127.0.0.1:", port+i)
	}
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	founders := make(map[string]string)
	var configs []host.Config
	for i, name := range []string{"a", "b", "c", "d"} {
		peers, err := quic.Config{Logger: logger}.Listen(addr(i), key)
		if err != nil {
			return err
		}
		defer peers.Close()
		founders[name] = peers.Addr()
		configs = append(configs, host.Config{Name: name, Dir: filepath.Join(dir, name), Transport: peers, Founders: founders, Logger: logger})
	}

	var urls []string
	failed := make(chan error, len(configs))
	for i, config := range configs {
		b, err := openBank(config)
		if err != nil {
			return err
		}
		defer b.Close()
		listener, err := net.Listen("tcp", addr(i))
		if err != nil {
			return err
		}
		server := &http.Server{Handler: b.handler(), ReadTimeout: requestTimeout}
		defer server.Close()
		go func() { failed <- errors.Join(errors.New("serving HTTP"), server.Serve(listener)) }()
		urls = append(urls, "http://"+listener.Addr().String())
	}
	fmt.Fprintf(out, tryThese, urls[0], urls[1:])
	select {
	case <-ctx.Done():
		return nil
	case err := <-failed:
		return err
	}
}
