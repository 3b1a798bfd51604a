package deploy

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

// A statefulSet is what the test needs of one.
type statefulSet struct {
	Spec struct {
		Replicas    int
		ServiceName string
		Template    struct {
			Spec struct {
				SecurityContext struct{ RunAsUser, RunAsGroup int }
				Containers      []container
				Volumes         []struct {
					Name   string
					Secret struct {
						SecretName string
						Items      []struct{ Key, Path string }
					}
				}
			}
		}
	}
}

type container struct {
	Command, Args []string
	Env           []struct {
		Name, Value string
		ValueFrom   struct{ FieldRef struct{ FieldPath string } }
	}
	Ports []struct {
		Name          string
		ContainerPort int
	}
	StartupProbe, LivenessProbe, ReadinessProbe probe
	Lifecycle                                   struct {
		PreStop struct{ Exec struct{ Command []string } }
	}
	VolumeMounts []struct{ Name, MountPath string }
}

type probe struct {
	TerminationGracePeriodSeconds int

	HTTPGet struct{ Path, Port, Scheme string }
}

// A kubelet runs a StatefulSet's pods as processes. Each has a network namespace, and a root
// directory with nothing but the binary, its volumes, and a hosts file that stands for the DNS.
type kubelet struct {
	t       *testing.T
	api     *apiServer
	name    string
	set     statefulSet
	binary  string
	network *netns.Network
	// used counts the machines that have had a pod, so that each start is at a new address.
	used int
	pods []*pod
}

type pod struct {
	name, root, user string
	env              []string
	// machine and process are nil while it does not run.
	machine *netns.Machine
	process *harness.Process
}

// read takes the StatefulSet as the server has it now.
func (k *kubelet) read() { k.set = get[statefulSet](k.api, "statefulset", k.name) }

func (k *kubelet) container() container { return k.set.Spec.Template.Spec.Containers[0] }

// newPod makes a pod's root directory and its variables.
func (k *kubelet) newPod(name, zone string) *pod {
	t, spec, c := k.t, k.set.Spec.Template.Spec, k.container()
	p := &pod{name: name, root: t.TempDir(), user: fmt.Sprint(spec.SecurityContext.RunAsUser, ":", spec.SecurityContext.RunAsGroup)}
	program := filepath.Join(p.root, c.Command[0])
	must(t, errors.Join(os.Chmod(p.root, 0o755), os.MkdirAll(filepath.Dir(program), 0o755), os.Link(k.binary, program)))
	for _, mount := range c.VolumeMounts {
		dir := filepath.Join(p.root, mount.MountPath)
		must(t, errors.Join(os.MkdirAll(dir, 0o755), os.Chown(dir, spec.SecurityContext.RunAsUser, spec.SecurityContext.RunAsGroup)))
		for _, v := range spec.Volumes {
			if v.Name != mount.Name {
				continue
			}
			for key, data := range k.api.secret(v.Secret.SecretName) {
				if v.Secret.Items == nil || slices.Contains(v.Secret.Items, struct{ Key, Path string }{key, key}) {
					writeFile(t, filepath.Join(dir, key), data)
				}
			}
		}
	}
	fields := map[string]string{"metadata.name": name, "metadata.labels['topology.kubernetes.io/zone']": zone}
	for _, v := range c.Env {
		p.env = append(p.env, v.Name+"="+p.expand(v.Value)+fields[v.ValueFrom.FieldRef.FieldPath])
	}
	k.pods = append(k.pods, p)
	k.publishNames()
	return p
}

var reference = regexp.MustCompile(`\$\(\w+\)`)

func (p *pod) expand(text string) string {
	return reference.ReplaceAllStringFunc(text, func(found string) string {
		for _, v := range p.env {
			if value, ok := strings.CutPrefix(v, found[2:len(found)-1]+"="); ok {
				return value
			}
		}
		return found
	})
}

// publishNames gives each pod that runs its own name, and the service's.
func (k *kubelet) publishNames() {
	var hosts []byte
	for _, p := range k.pods {
		if p.machine != nil {
			hosts = fmt.Appendf(hosts, "%s %s.%s.%s.svc.cluster.local %s.%[4]s.svc\n", p.machine.IP, p.name, k.set.Spec.ServiceName, namespace, k.name)
		}
	}
	for _, p := range k.pods {
		writeFile(k.t, filepath.Join(p.root, "etc", "hosts"), hosts)
	}
}

// chrootArgs returns the arguments with which chroot runs a command in a pod.
func (p *pod) chrootArgs(command []string) []string {
	return slices.Concat([]string{"--userspec=" + p.user, p.root}, command)
}

// start returns once the pod has passed its startup probe.
func (k *kubelet) start(p *pod) {
	k.t.Helper()
	p.machine, k.used = k.network.Machines[k.used], k.used+1
	k.publishNames()
	command := slices.Concat(k.container().Command, k.container().Args)
	for i := range command {
		command[i] = p.expand(command[i])
	}
	must(k.t, p.machine.Do(func() error {
		p.process = harness.SpawnProgram(k.t, p.name, "chroot", p.env, p.chrootArgs(command)...)
		return nil
	}))
	harness.Eventually(k.t, func() error {
		if !p.process.Running() {
			k.t.Fatalf("%s has ended", p.name)
		}
		return k.probe(p, k.container().StartupProbe)
	})
}

func (k *kubelet) awaitReady(p *pod) {
	k.t.Helper()
	harness.Eventually(k.t, func() error { return k.probe(p, k.container().ReadinessProbe) })
	must(k.t, k.probe(p, k.container().LivenessProbe))
}

// stop runs the pod's hook, and requires an orderly exit.
func (k *kubelet) stop(p *pod) {
	k.t.Helper()
	_, err := k.exec(p, p.machine.Namespace, k.container().Lifecycle.PreStop.Exec.Command...)
	must(k.t, err)
	if p.process.Signal(syscall.SIGTERM); p.process.Wait() != 0 {
		k.t.Fatalf("%s did not exit with 0", p.name)
	}
	p.machine, p.process = nil, nil
	k.publishNames()
}

// exec runs a command among a pod's files and variables.
func (k *kubelet) exec(p *pod, within *netns.Namespace, command ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(k.t.Context(), "chroot", p.chrootArgs(command)...)
	cmd.Env, cmd.Stdout, cmd.Stderr = p.env, &stdout, &stderr
	if err := within.Do(cmd.Run); err != nil {
		return "", fmt.Errorf("in %s, %q: %w: %s%s", p.name, command, err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

// probe asks by the pod's address, and as a kubelet does, checks no certificate.
func (k *kubelet) probe(p *pod, pr probe) error {
	address := ""
	for _, port := range k.container().Ports {
		if port.Name == pr.HTTPGet.Port {
			address = net.JoinHostPort(p.machine.IP, strconv.Itoa(port.ContainerPort))
		}
	}
	client := http.Client{Timeout: 2 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = k.network.Hub.Do(func() (err error) {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}}
	request, err := http.NewRequestWithContext(k.t.Context(), http.MethodGet, strings.ToLower(pr.HTTPGet.Scheme)+"://"+address+pr.HTTPGet.Path, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s of %s: %s", pr.HTTPGet.Path, p.name, response.Status)
	}
	return nil
}
