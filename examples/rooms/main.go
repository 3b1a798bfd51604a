// Rooms is a chat service with a shard for each room, which the stock raft-host
// command operates. It runs the hosts a to d on loopback until it is interrupted.
//
//	go run ./examples/rooms -port 7900 -dir rooms-data
//	curl -N 127.0.0.1:7902/rooms/lobby/events &
//	curl 127.0.0.1:7900/rooms/lobby -d hello
//	curl 127.0.0.1:7901/rooms/lobby
package main

import (
	"context"
	"encoding/json"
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
	"sync"
	"syscall"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
)

// A room is read in one answer, which may have at most 9 MiB.
const maxRoomBytes, errFull = 8 << 20, shard.Rejection("the room is full")

// A room is the state of one shard.
type room struct {
	Messages []string
	Bytes    int
	Events   feed.History
}

func (r *room) Apply(message string, at shard.Stamp) (count int, err error) {
	size := r.Bytes + len(message) + 8 // the encoding adds a few bytes to each message
	if size > maxRoomBytes {
		return 0, errFull
	}
	r.Messages, r.Bytes = append(r.Messages, message), size
	r.Events.Emit(at, "", []byte(message))
	return len(r.Messages), nil
}

func (r *room) Query(struct{}) ([]string, error) { return r.Messages, nil }
func (r *room) Feed() shard.Feed                 { return &r.Events }

var kind = shard.InMemory("room", &room{})

func routes(c *cluster.Cluster) http.Handler {
	rooms, mux := cluster.BindNames(kind, c), http.NewServeMux()
	handle := func(pattern string, role admin.Role, serve func(context.Context, *http.Request) (any, error)) {
		mux.Handle(pattern, admin.Require(role, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithTimeout(r.Context(), 10*time.Second)
			defer cancel()
			switch answer, err := serve(ctx, r); {
			case err == nil:
				w.Header().Set("Content-Type", "application/json")
				_ = json.NewEncoder(w).Encode(answer) // it fails only if the caller has gone
			case errors.Is(err, shard.ErrOutcomeUnknown): // the message may have been stored
				http.Error(w, err.Error(), http.StatusGatewayTimeout)
			case errors.Is(err, cluster.ErrInvalidName), errors.Is(err, errFull):
				http.Error(w, err.Error(), http.StatusBadRequest)
			default:
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
			}
		})))
	}
	handle("POST /rooms/{name}", admin.Write, func(ctx context.Context, r *http.Request) (any, error) {
		message, err := io.ReadAll(io.LimitReader(r.Body, maxRoomBytes)) // one that is cut here does not fit
		if err != nil {
			return nil, err
		}
		return rooms.Write(ctx, r.PathValue("name"), string(message)) // the first write creates the shard
	})
	handle("GET /rooms/{name}", admin.Read, func(ctx context.Context, r *http.Request) (any, error) {
		messages, err := rooms.Read(ctx, r.PathValue("name"), struct{}{})
		if errors.Is(err, cluster.ErrNoName) {
			err = nil // a room that nobody has written to is empty
		}
		return append([]string{}, messages...), err
	})
	mux.Handle("GET /rooms/{name}/events", admin.ServeFeed(func(ctx context.Context, r *http.Request, o feed.Options) (feed.Watcher, error) {
		return rooms.Watch(ctx, r.PathValue("name"), o)
	}))
	return mux
}

func main() {
	dir := flag.String("dir", "rooms-data", "keep the data in this `directory`")
	port := flag.Int("port", 7900, "host i has this `port` plus i, on TCP for HTTP and on UDP for its peers")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	key, err := identity.FromKey(identity.GenerateKey()) // hosts in separate processes share a key file
	check(err)
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	at := func(i int) string { return fmt.Sprint("127.0.0.1:", *port+i) }
	founders := map[string]string{"a": at(0), "b": at(1), "c": at(2), "d": at(3)}

	var running sync.WaitGroup
	opened := make(chan *cluster.Cluster, len(founders))
	for name, addr := range founders {
		peers, err := quic.Config{Logger: logger}.Listen(addr, key)
		check(err)
		node := cluster.Config{Named: map[string]shard.Factory{kind.Name(): kind.Open}}
		node.Host = host.Config{Name: name, Dir: filepath.Join(*dir, name), Transport: peers, Founders: founders, Logger: logger}
		running.Go(func() {
			var c *cluster.Cluster // it stays nil if the host cannot start
			announce := sync.OnceFunc(func() { opened <- c })
			err := admin.Run(ctx, node, admin.Config{Addr: addr}, func(own *cluster.Cluster) http.Handler { c = own; announce(); return routes(c) })
			if _, portTaken := errors.AsType[*net.OpError](err); portTaken {
				check(err)
			} else if announce(); err != nil { // the others go on, as they should after "raft-host host remove"
				logger.Error("a host has stopped", "host", name, "error", err)
			}
		})
	}
	ready := 0
	for range founders {
		if c := <-opened; c != nil && c.Ready(ctx) == nil {
			ready++
		}
	}
	if ready > 0 {
		fmt.Printf("ready: %d hosts, from http://%s on\n", ready, founders["a"])
	}
	if running.Wait(); ctx.Err() == nil {
		check(errors.New("every host has stopped"))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
