package integration

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

// redisTool finds "server", "cli" or "benchmark", or skips the test.
func redisTool(t *testing.T, name string) string {
	t.Helper()
	for _, maker := range []string{"redis-", "valkey-"} {
		if path, err := exec.LookPath(maker + name); err == nil {
			return path
		}
	}
	t.Skipf("neither redis-%s nor valkey-%[1]s is on PATH: install Redis or Valkey, as .ci/run does", name)
	return ""
}

// redisCluster founds a cluster whose hosts serve Redis on their spare addresses.
func redisCluster(t *testing.T, names []string, flags ...string) *harness.Cluster {
	t.Helper()
	c := harness.New(t, "quic", flags...)
	for _, name := range names {
		h := c.Add(name)
		h.Args = append(h.Args, "--redis", h.Spare)
	}
	c.Found(names...)
	return c
}

// A respValue is a reply, with its type as on the wire.
type respValue struct {
	kind  byte
	text  string
	items []respValue
}

// String is short for what tests expect: +OK, :1, $text, nil, [:1 :2].
func (v respValue) String() string {
	switch {
	case v.items != nil:
		return fmt.Sprint(v.items)
	case v.kind == '_':
		return "nil"
	}
	return string(v.kind) + v.text
}

// A respConn shows exactly what a server sends, which no real client does.
type respConn struct {
	net.Conn
	t  *testing.T
	in *bufio.Reader
}

func dialRESP(t *testing.T, addr string, trust *tls.Config) *respConn {
	t.Helper()
	socket, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() })
	if trust != nil {
		trust = trust.Clone()
		trust.ServerName = "127.0.0.1"
		socket = tls.Client(socket, trust)
	}
	return &respConn{socket, t, bufio.NewReader(socket)}
}

func (c *respConn) must(err error) {
	if err != nil {
		c.t.Helper()
		c.t.Fatal(err)
	}
}

func (c *respConn) raw(text string) {
	c.t.Helper()
	c.must(c.SetDeadline(time.Now().Add(harness.Patience)))
	_, err := io.WriteString(c, text)
	c.must(err)
}

func (c *respConn) send(commands ...[]string) {
	c.t.Helper()
	var b strings.Builder
	for _, args := range commands {
		fmt.Fprintf(&b, "*%d\r\n", len(args))
		for _, arg := range args {
			fmt.Fprintf(&b, "$%d\r\n%s\r\n", len(arg), arg)
		}
	}
	c.raw(b.String())
}

func (c *respConn) receive() respValue {
	c.t.Helper()
	line, err := c.in.ReadString('\n')
	c.must(err)
	v := respValue{kind: line[0], text: strings.TrimSuffix(line[1:], "\r\n")}
	n, _ := strconv.Atoi(v.text)
	switch {
	case n < 0 && v.kind != ':':
		v.kind, v.text = '_', line // the null string and the null array differ
	case v.kind == '$' || v.kind == '=':
		data := make([]byte, n+2)
		_, err := io.ReadFull(c.in, data)
		c.must(err)
		v.text = string(data[:n])
	case v.kind == '%':
		n *= 2
		fallthrough
	case v.kind == '*' || v.kind == '~':
		v.items = make([]respValue, n)
		for i := range v.items {
			v.items[i] = c.receive()
		}
	}
	return v
}

func (c *respConn) do(args ...string) respValue {
	c.t.Helper()
	c.send(args)
	return c.receive()
}

// expect sends lines of "COMMAND => reply" as one pipeline. A reply that ends in
// "..." is a prefix.
func (c *respConn) expect(script ...string) {
	c.t.Helper()
	var commands [][]string
	for _, line := range script {
		command, _, _ := strings.Cut(line, " => ")
		commands = append(commands, strings.Split(command, " "))
	}
	c.send(commands...)
	for _, line := range script {
		command, want, _ := strings.Cut(line, " => ")
		got := c.receive().String()
		if prefix, open := strings.CutSuffix(want, "..."); got != want && (!open || !strings.HasPrefix(got, prefix)) {
			c.t.Fatalf("%.100q gave %.300q, want %.300q", command, got, want)
		}
	}
}

func (c *respConn) expectEnd() {
	c.t.Helper()
	if rest, err := io.ReadAll(c.in); len(rest) > 0 || err != nil {
		c.t.Fatalf("got %q, %v; want the connection's end", rest, err)
	}
}

// scanAll returns the keys of a whole SCAN as one array, or its error.
func (c *respConn) scanAll(options ...string) respValue {
	c.t.Helper()
	all := respValue{kind: '*', items: []respValue{}}
	for cursor := "0"; ; {
		page := c.do(append([]string{"SCAN", cursor}, options...)...)
		if page.items == nil {
			return page
		}
		all.items = append(all.items, page.items[1].items...)
		if cursor = page.items[0].text; cursor == "0" {
			return all
		}
	}
}
