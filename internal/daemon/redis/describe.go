package redis

import (
	"bytes"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/kv/ops"
)

// redisVersion is the Redis whose commands these are. Clients choose by it.
const redisVersion = "7.0.0"

func lines(fields ...string) string { return strings.Join(fields, "\r\n") + "\r\n" }

func (c *conn) info(args [][]byte) error {
	_, port, _ := net.SplitHostPort(c.listener.Addr().String())
	sections := [][]string{
		{"Server", "redis_version:" + redisVersion, "server_name:raft-host", "redis_mode:cluster", fmt.Sprint("process_id:", os.Getpid()),
			"tcp_port:" + port, fmt.Sprint("uptime_in_seconds:", int64(time.Since(c.started).Seconds()))},
		{"Clients", fmt.Sprint("connected_clients:", c.clients.Load()), fmt.Sprint("maxclients:", c.MaxClients)},
		{"Memory", "maxmemory:0", "maxmemory_policy:noeviction"},
		{"Persistence", "loading:0", "aof_enabled:1"},
		{"Stats", fmt.Sprint("total_connections_received:", c.lastID.Load())},
		{"Replication", "role:master", "connected_slaves:0"},
		{"Cluster", "cluster_enabled:1"},
		{"Keyspace"}, // empty, since counting reads every key
	}
	var wanted []string
	for _, s := range sections {
		if len(args) == 1 || slices.ContainsFunc(args[1:], func(word []byte) bool {
			return is(word, s[0]) || is(word, "all") || is(word, "default") || is(word, "everything")
		}) {
			wanted = append(wanted, "# "+lines(s...))
		}
	}
	c.w.text(strings.Join(wanted, "\r\n"))
	return nil
}

// hostTime gives this host's clock, which is not the one that decides expiries.
func hostTime(*plan, [][]byte) (reply, error) {
	return constant(func(w *writer) {
		now := time.Now()
		w.array(2)
		w.strings(strconv.FormatInt(now.Unix(), 10), strconv.Itoa(now.Nanosecond()/1000))
	}), nil
}

// settings returns those of the Redis that would be most like this store.
func (c *conn) settings() [][2]string {
	return [][2]string{
		{"appendfsync", "always"}, {"appendonly", "yes"}, {"cluster-enabled", "yes"}, {"databases", "1"},
		{"maxclients", strconv.Itoa(c.MaxClients)}, {"maxmemory", "0"}, {"maxmemory-policy", "noeviction"},
		{"notify-keyspace-events", "g$xKE"}, {"proto-max-bulk-len", strconv.Itoa(ops.MaxValueBytes)}, {"save", ""}, {"timeout", "0"},
	}
}

var configCommands = map[string]subcommand{"get": {-3, func(c *conn, args [][]byte) error {
	var found []string
	for _, s := range c.settings() {
		if slices.ContainsFunc(args[2:], func(pattern []byte) bool { return matches(bytes.ToLower(pattern), []byte(s[0])) }) {
			found = append(found, s[:]...)
		}
	}
	c.w.pairs(len(found) / 2)
	c.w.strings(found...)
	return nil
}}, "set": {-4, func(c *conn, args [][]byte) error {
	// Libraries turn notifications on before they subscribe. They are always on.
	if len(args) != 4 || !is(args[2], "notify-keyspace-events") {
		return replyError("ERR CONFIG SET takes only notify-keyspace-events: raft-host does not support it for '" + excerpt(args[2]) + "'")
	}
	c.w.ok()
	return nil
}}}

func (c *conn) command(args [][]byte) error {
	if len(args) == 1 {
		return c.commandInfo(args)
	}
	return subcommands(commandCommands)(c, args)
}

var commandCommands = map[string]subcommand{
	"info":    {-2, (*conn).commandInfo},
	"docs":    {-2, (*conn).commandDocs},
	"getkeys": {-3, (*conn).commandKeys},
	"count": {2, func(c *conn, _ [][]byte) error {
		c.w.integer(int64(len(commands)))
		return nil
	}},
	"list": {2, func(c *conn, _ [][]byte) error {
		c.w.array(len(commands))
		c.w.strings(slices.Sorted(maps.Keys(commands))...)
		return nil
	}},
}

// named returns the commands named after a subcommand, with nil for unknown
// ones, or else all.
func named(args [][]byte) (list []*command) {
	if len(args) <= 2 {
		return slices.SortedFunc(maps.Values(commands), func(a, b *command) int { return strings.Compare(a.name, b.name) })
	}
	for _, name := range args[2:] {
		cmd, _ := lookup(commands, name)
		list = append(list, cmd)
	}
	return list
}

func (c *conn) commandInfo(args [][]byte) error {
	w, list := &c.w, named(args)
	w.array(len(list))
	for _, cmd := range list {
		if cmd == nil {
			w.null()
			continue
		}
		w.array(10)
		w.strings(cmd.name)
		w.integer(int64(cmd.arity))
		w.set(1)
		w.status(cmd.flag())
		w.integer(int64(cmd.keys.first))
		w.integer(int64(cmd.keys.last))
		w.integer(int64(cmd.keys.step))
		for range 4 { // ACL categories, tips, key specifications and subcommands
			w.array(0)
		}
	}
	return nil
}

func (cmd *command) flag() string {
	switch {
	case cmd.role >= admin.Write:
		return "write"
	case cmd.role == admin.None:
		return "no_auth"
	case cmd.keys.first > 0 && !cmd.controlsTxn:
		return "readonly"
	}
	return "stale"
}

func (c *conn) commandDocs(args [][]byte) error {
	list := slices.DeleteFunc(named(args), func(cmd *command) bool { return cmd == nil })
	c.w.pairs(len(list))
	for _, cmd := range list {
		group := "server"
		if cmd.keys.first > 0 {
			group = "string"
		}
		c.w.strings(cmd.name)
		c.w.pairs(2)
		c.w.strings("summary", cmd.syntax, "group", group)
	}
	return nil
}

func (c *conn) commandKeys(args [][]byte) error {
	args = args[2:]
	cmd, known := lookup(commands, args[0])
	switch {
	case !known:
		return replyError("ERR Invalid command specified")
	case cmd.keys.first == 0:
		return replyError("ERR The command has no key arguments")
	case !fits(cmd.arity, args):
		return replyError("ERR Invalid number of arguments specified for command")
	}
	var keys []string
	for i := cmd.keys.first; i < cmd.keys.end(args); i += cmd.keys.step {
		keys = append(keys, string(args[i]))
	}
	c.w.array(len(keys))
	c.w.strings(keys...)
	return nil
}
